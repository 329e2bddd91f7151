import parts
import pytest
import tiny

from baton.device import kernels as products


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # without and with biases
@pytest.mark.parametrize("micro_batch_tokens", [20, 999])
def test_onednn_gives_the_reference_on_any_processor(monkeypatch, kind, micro_batch_tokens):
    calls = []
    monkeypatch.setattr(products, "_SMALL_PRODUCT", 0)
    monkeypatch.setattr(products, "_mkl_holds_back", lambda: calls.append(1) or True)
    model = tiny.model(kind, vocab_size=2100)  # whose gradient is added in two parts
    parts.assert_exact(model, True, micro_batch_tokens=micro_batch_tokens)
    assert calls
