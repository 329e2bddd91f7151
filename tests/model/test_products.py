import parts
import pytest
import tiny
import torch
import torch.nn.functional as F

from baton.device import kernels as products
from baton.model.linear import product


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # without and with biases
@pytest.mark.parametrize("micro_batch_tokens", [20, 999])
def test_onednn_gives_the_reference_on_any_processor(monkeypatch, kind, micro_batch_tokens):
    calls = []
    monkeypatch.setattr(products, "_SMALL_PRODUCT", 0)
    monkeypatch.setattr(products, "_mkl_holds_back", lambda: calls.append(1) or True)
    model = tiny.model(kind, vocab_size=2100)  # whose gradient is added in two parts
    parts.assert_exact(model, True, micro_batch_tokens=micro_batch_tokens)
    assert calls


@pytest.mark.parametrize("rows", [1, 7, 16, 17, 50, 64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_compiled_product_is_linear_whatever_shares_the_pass(rows, has_bias, monkeypatch):
    torch.manual_seed(rows)
    inputs, weight = torch.randn(1, rows, 2 * 259)[..., ::2], torch.randn(261, 259)
    bias = torch.randn(261) if has_bias else None
    expected = F.linear(inputs, weight, bias)
    monkeypatch.delattr(F, "linear")
    found = product(inputs, weight, bias, is_compiled=True)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(found[0, -1:], product(inputs[0, -1:], weight, bias, is_compiled=True))
