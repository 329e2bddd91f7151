"""A kernel that fails its check is named once, and the reference takes its place."""

import sys

import parts
import pytest
import tiny
import torch

from baton.attention import selection
from baton.attention.flash import FlashTree
from baton.attention.paged import CompiledDecode
from baton.attention.tiles import GatheredDecode, TiledTree
from baton.device.hardware import get_device
from baton.model import Policy, elementwise

triton_plans = pytest.importorskip("baton.attention.triton_plans")
TritonTree, TritonDecode = triton_plans.TritonTree, triton_plans.TritonDecode
MODEL = {"kind": "gemma2", **tiny.MIXED, "attn_logit_softcapping": 0.4}


@pytest.fixture(autouse=True)
def first_start(monkeypatch):
    monkeypatch.setattr(selection, "_said", {"interpreter"})
    selection._proven.cache_clear()
    yield
    selection._proven.cache_clear()


def chosen(kernels, model=None):
    found = Policy(model or tiny.model(**MODEL), kernels=kernels).kernels
    return found.trees, found.decode


def test_each_setting_on_a_cpu(caplog):
    assert chosen("auto") == ([TiledTree], CompiledDecode)
    assert chosen("torch") == ([TiledTree], GatheredDecode)
    assert chosen("triton") == ([TritonTree, TiledTree], TritonDecode)
    assert not caplog.records
    selection._said.clear()
    chosen("triton"), chosen("triton")
    assert caplog.text.count("Triton's interpreter, which is far too slow") == 1


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("tree_forward", {"window": 2**30}),
        ("tree_query_gradient", {"scale": float("nan")}),
        ("tree_key_gradient", {"CAP": 0.0}),
        ("decode_part", {"window": 22}),
    ],
)
def test_kernel_with_other_numbers_is_not_used(monkeypatch, caplog, kernel, fault):
    def launch(launched, *arguments, plain=triton_plans.launch, **named):
        plain(launched, *arguments, **named | (fault if launched.__name__ == kernel else {}))

    monkeypatch.setattr(triton_plans, "launch", launch)
    in_tree = kernel.startswith("tree")
    expected = ([TiledTree], TritonDecode) if in_tree else ([TritonTree, TiledTree], GatheredDecode)
    assert chosen("triton") == chosen("triton") == expected
    (message,) = caplog.messages
    assert "is not used" in message and "differs from the reference" in message


def test_kernel_that_does_not_compile_is_not_used(monkeypatch, caplog):
    def launch(*_, **__):
        raise RuntimeError("at 3:1:\nout of resource: shared memory")

    monkeypatch.setattr(triton_plans, "launch", launch)
    parts.assert_exact(tiny.model(**MODEL), fast=True, kernels="triton")
    assert chosen("triton", tiny.model()) == ([TiledTree], GatheredDecode)
    assert [m.endswith("out of resource: shared memory.") for m in caplog.messages] == [True] * 2


def test_missing_triton_is_named(monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "baton.attention.triton_plans")
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    assert chosen("triton") == ([TiledTree], GatheredDecode)
    assert "triton is not installed. Install it, or set model.kernels=torch" in caplog.text


def test_flash_attention_that_cannot_run_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(selection, "has_flash_attention", lambda _: True)
    assert chosen("torch", tiny.model().bfloat16())[0] == [TiledTree]
    assert caplog.text.count("FlashAttention is not used") == 1


def test_compiled_layers_with_other_numbers_are_not_used(monkeypatch, caplog):
    def call(library, name, *arguments, plain=elementwise.call_compiled):
        plain(library, name, *arguments)
        if name == "swiglu_gradient":
            arguments[-1].mul_(1.01)

    monkeypatch.setattr(elementwise, "call_compiled", call)
    assert elementwise.library.__wrapped__() is None
    assert "differ from torch's" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accelerator_has_its_fast_kernels(dtype, caplog):
    trees = [FlashTree] * (dtype == torch.bfloat16) + [TritonTree, TiledTree]
    model = tiny.model("mistral", head_dim=128, sliding_window=9).to(get_device(), dtype)
    assert chosen("auto", model) == (trees, TritonDecode), caplog.text
