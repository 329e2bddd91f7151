import pytest
import torch
from parts import request

from baton.errors import TrainingError
from baton.sampler.sampling import _cut, sample_tokens

TOKENS = [3, 200, 256, 511, 599]  # within and across blocks, in a vocabulary that ends mid-block
SHARES = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])
DRAWS = 8000


def logits(rows):
    row = torch.full((600,), -torch.inf)
    row[TOKENS] = SHARES.log()
    return row.repeat(rows, 1)


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, SHARES),
        ({"temperature": 2.0}, SHARES.sqrt()),
        ({"top_k": 3}, SHARES[:3]),
        ({"top_k": 9999}, SHARES),
        ({"top_p": 0.5}, SHARES[:2]),
        ({"top_p": 1e-9}, SHARES[:1]),
        ({"top_p": 0.8, "top_k": 3}, SHARES[:2]),  # 0.7 / 0.85 of the top three
        ({"temperature": 0}, SHARES[:1]),
    ],
)
def test_tokens_follow_the_distribution(varied, settings, expected):
    counter, zeros = list(range(DRAWS)), [0] * DRAWS
    seeds, positions = (counter, zeros) if varied == "seed" else (zeros, counter)
    tokens, _ = sample_tokens(
        logits(DRAWS), [request([1], s, **settings) for s in seeds], positions
    )
    assert set(tokens) == set(TOKENS[: len(expected)])
    found = [tokens.count(token) / DRAWS for token in TOKENS[: len(expected)]]
    assert found == pytest.approx((expected / expected.sum()).tolist(), abs=0.02)


def test_small_probabilities_count_in_a_large_vocabulary():
    rows = torch.randn(8, 262_144, generator=torch.Generator().manual_seed(0)) * 3
    tokens, found = sample_tokens(rows, [request([1], seed) for seed in range(8)], [0] * 8)
    expected = rows.double().log_softmax(-1)[range(8), tokens]
    assert found == pytest.approx(expected.tolist(), abs=3e-6)


def test_draws_of_a_seed_never_change():
    """Stored runs are continued and compared by them."""
    requests = [request([1], seed) for seed in (0, 1, 2**63, 2**64 - 1)]
    assert sample_tokens(torch.zeros(4, 1000), requests, [0, 1, 2, 3])[0] == [240, 17, 780, 257]


def test_rows_with_other_settings_do_not_disturb_each_other():
    cuts = [{}, {"top_k": 2}, {"top_p": 0.8}, {"temperature": 0}, {"temperature": 3.0}] * 20
    requests = [request([1], seed, **cut) for seed, cut in enumerate(cuts)]
    alone = [sample_tokens(logits(1), [asked], [0])[0][0] for asked in requests]
    assert sample_tokens(logits(len(cuts)), requests, [0] * len(cuts))[0] == alone


def test_rounding_leaves_draws_from_a_large_vocabulary_unchanged():
    torch.manual_seed(0)
    flat = torch.randn(400, 50_000)
    requests = [request([1], seed) for seed in range(400)]
    noisy = flat + 1e-5 * torch.randn_like(flat)
    assert (
        sample_tokens(flat, requests, [0] * 400)[0] == sample_tokens(noisy, requests, [0] * 400)[0]
    )


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.5}])
def test_nan_logits_stop_the_run(settings):
    with pytest.raises(TrainingError, match="not finite"):
        sample_tokens(torch.full((1, 9), torch.nan), [request([1], **settings)], [0])


def test_cuts_equal_those_of_a_sort_however_far_they_reach():
    torch.manual_seed(0)
    cuts = [(k, p) for k in (None, 1, 40, 700) for p in (0.3, 0.9, 1.0) for _ in range(3)]
    probs = (torch.randn(len(cuts), 9000) * torch.tensor([0.1, 2, 6] * 12)[:, None]).softmax(-1)
    found = _cut(probs, [request([1], top_k=k, top_p=p) for k, p in cuts]).count_nonzero(1)
    for row, count, (k, p) in zip(probs.double(), found, cuts, strict=True):
        best = row.sort(descending=True).values[:k]
        assert count == (len(best) if p == 1 else (best.cumsum(0) - best < p * best.sum()).sum())
