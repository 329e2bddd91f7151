import subprocess
import sys

import head_peaks
import injection
import pytest
import reference
import torch
from parts import peak_bytes

from baton.model.head import LMHead, OwnHead


def inputs(rows, vocab, size=8):
    torch.manual_seed(0)
    tensors = (torch.randn(rows, size), torch.randn(vocab, size), torch.randn(vocab))
    return *(tensor.requires_grad_() for tensor in tensors), torch.randint(vocab, (rows,))


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("rows_a_chunk", [1, 5, 100])
@pytest.mark.parametrize("shares", [(1, 0), (0, 1), (1, 0.5)])
def test_chunks_give_the_plain_formula(tune, softcap, rows_a_chunk, shares):
    tune(head_chunk=rows_a_chunk * 150_000, softmax_block=2 * 150_000)
    hidden, weight, bias, targets = inputs(12, 150_000)
    logits = (hidden.double() @ weight.double().T + bias) * 0.5  # float32 would err as much
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    plain = (logits / 0.7).log_softmax(-1)
    expected = plain[range(12), targets].float(), -(plain.exp() * plain).sum(-1).float()
    found = LMHead(weight, bias, 0.5, softcap).logprobs(hidden, targets, 0.7)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    def gradients(outputs):
        terms = [s * out @ torch.arange(12.0) for s, out in zip(shares, outputs, strict=True) if s]
        return dict(enumerate(torch.autograd.grad(sum(terms), [hidden, weight, bias])))

    reference.assert_same(gradients(found), gradients(expected))


@pytest.mark.parametrize("is_body_trained", [True, False])
@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_own_head_gives_the_plain_formula(tune, is_body_trained, shape):
    tune(head_chunk=8 * 5 * 100)
    hidden, weight, bias, _ = inputs(12, 100)
    hidden.requires_grad_(is_body_trained)
    head, targets = OwnHead(lambda x: x.tanh() @ weight.T + bias, 100), torch.randint(100, shape)
    plain = (head.forward(hidden) / 0.7).log_softmax(-1)
    expected = plain.gather(1, targets.view(12, -1)).view(shape), -(plain.exp() * plain).sum(-1)
    found = head.logprobs(hidden, targets, 0.7)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(head.collisions(hidden, 0.7), (2 * plain).exp().sum(-1))
    leaves, shares = [weight, bias, *[hidden] * is_body_trained], list(map(torch.randn_like, found))
    gradients = torch.autograd.grad(expected, leaves, shares)
    torch.autograd.backward(found, shares)
    torch.testing.assert_close([leaf.grad for leaf in leaves], gradients, atol=1e-4, rtol=0)


GROWTH = """
import psutil, torch
from baton.device.memory import reusing_memory
from baton.model.head import OwnHead

weight = torch.randn(250_000, 8, requires_grad=True)
head = OwnHead(lambda states: states.tanh() @ weight.T, len(weight))
with reusing_memory(weight.device):  # so the process never shrinks
    before = psutil.Process().memory_info().rss
    sum(head.logprobs(torch.randn(2000, 8), torch.arange(2000), 1.0)).sum().backward()
    print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.slow
def test_own_head_leaves_no_gaps_in_the_heap_that_add_up():
    assert int(subprocess.check_output([sys.executable, "-c", GROWTH])) < 2000 * 250_000 * 4 / 2


@pytest.mark.parametrize("offset", [0, 1000])
def test_small_probabilities_count_in_a_large_vocabulary(offset):
    torch.manual_seed(0)
    logits = torch.randn(8, 262_144) * 3 + offset
    weight = logits.T.contiguous().requires_grad_()
    plain = logits.double().log_softmax(-1)
    targets = logits.argmax(-1)
    chosen, entropy = LMHead(weight).logprobs(torch.eye(8), targets, 1.0)
    chosen.sum().backward()
    found = chosen, entropy, weight.grad.T[range(8), targets]
    best = plain.amax(-1)
    expected = best, -(plain.exp() * plain).sum(-1), 1 - best.exp()
    torch.testing.assert_close(found, expected, atol=3e-6, rtol=0, check_dtype=False)
    found = OwnHead(lambda given: given, 262_144).logprobs(logits, targets, 1.0)
    torch.testing.assert_close(found, expected[:2], atol=3e-6, rtol=0, check_dtype=False)


def test_peak_memory_follows_the_chunk_and_not_the_tokens(tune):
    def peak(rows, rows_a_chunk):
        tune(head_chunk=rows_a_chunk * 150_000)
        hidden, weight, _, targets = inputs(rows, 150_000)
        return peak_bytes(
            lambda: sum(LMHead(weight).logprobs(hidden, targets, 1.0)).sum().backward()
        )

    row = 150_000 * 4
    assert peak(256, 16) < 1.1 * peak(64, 16) < 64 * row
    assert peak(256, 128) > 128 * row


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=[pytest.mark.slow] * ("own" in p)) for p in head_peaks.PATHS],
)
def test_no_pass_grows_as_tokens_times_vocabulary(tune, tmp_path, monkeypatch, path):
    injection.use_cpu(monkeypatch)
    vocab = 40_000
    tune(head_chunk=64 * vocab)
    peaks = head_peaks.measurer(path, vocab, tmp_path)
    few, many = peaks(128), peaks(384)
    for name, size in many.items():
        assert size - few[name] < 256 * vocab * 4 / 8, name
