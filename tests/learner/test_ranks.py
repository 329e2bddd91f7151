"""The number of ranks, and how they share the model and the batch, change nothing."""

import copy
import math
from datetime import timedelta

import on_ranks
import parts
import pytest
import reference
import tiny
import torch
import torch.distributed as dist
from parts import Rig

from baton.errors import WorkerError
from baton.parallel.mesh import ParallelDims, ParallelSizes
from baton.workers.shares import share_out

MODEL = tiny.model(tie_word_embeddings=True)
BATCH = parts.batch(MODEL)
LAYOUTS = [(2, 2), (3, 3), (2, 1), (4, 2)]  # ranks, and how many share one copy
UNCHECKED = {"max_logprob_gap": 1e9}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), MODEL)


def shared(batch, ranks):
    return share_out(batch, ranks, 100, lambda example: bool(example.advantage))


@pytest.mark.parametrize("tokens", [None, 24, 1])
@pytest.mark.parametrize(("size", "shard_size"), LAYOUTS)
def test_gradient_and_metrics_are_those_of_one_rank(on, path, size, shard_size, tokens):
    settings = {"shard_size": shard_size, "micro_batch_tokens": tokens}
    results = on(size, on_ranks.train, path=path, steps=[[shared(BATCH, size)]], **settings)
    one = Rig(MODEL)
    one.gradient(BATCH)
    for result in results:
        assert result["fast"]
        reference.assert_same(result["gradients"][0], reference.gradients(MODEL, BATCH))
        assert result["metrics"][0] == pytest.approx(one.metrics, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "aggregation",
    ["token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"],
)
def test_denominators_span_all_ranks(on, path, aggregation):
    (result, *_) = on(
        3, on_ranks.train, path=path, steps=[[shared(BATCH, 3)]], aggregation=aggregation
    )
    expected = reference.gradients(MODEL, BATCH, aggregation=aggregation)
    reference.assert_same(result["gradients"][0], expected)


def lopsided(model):
    long = parts.example(model, range(10, 40), range(40, 100), 0.7)
    short = [parts.example(model, [5 + n % 3] * 4, [n + 9, 7], n - 5.5) for n in range(12)]
    stemless = [parts.example(model, [9], range(n, n + 9), n - 11.5) for n in range(10, 14)]
    return {
        "one long row against many short": [[long], short, short[:1]],
        "fewer rows than ranks": [[], [long], []],
        "a rank with zero advantages only": [[long._replace(advantage=0.0)], short, []],
        "prompts of one token": [stemless, short, [long]],
    }


@pytest.mark.parametrize("recompute", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("case", lopsided(MODEL))
def test_ranks_with_unequal_work_stay_in_step(on, path, case, recompute):
    shares = lopsided(MODEL)[case]
    settings = {"micro_batch_tokens": 12, "recompute": recompute}
    (result, *_) = on(3, on_ranks.train, path=path, steps=[[shares]], **settings)
    expected = reference.gradients(MODEL, [e for share in shares for e in share])
    reference.assert_same(result["gradients"][0], expected)


@pytest.mark.parametrize(
    ("kind", "settings", "fast"),
    [
        ("llama", {}, True),  # with a head of its own
        ("gemma2", {"sliding_window": 4}, True),
        ("phi", {}, True),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 1}, True),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1}, True),  # an empty shard
        ("bloom", {}, False),
    ],
)
def test_other_architectures(on, tmp_path, kind, settings, fast):
    model = tiny.model(kind, **settings)
    batch = parts.batch(model)
    steps = [[[batch[:1], batch[1:3], batch[3:]]]]
    path = tiny.save(tmp_path, model)
    (result, *_) = on(3, on_ranks.train, path=path, steps=steps, micro_batch_tokens=24)
    assert result["fast"] == fast
    reference.assert_same(result["gradients"][0], reference.gradients(model, batch))


OWN_CODE = """
import torch, transformers
class Config(transformers.LlamaConfig):
    model_type = "own"
class Experts(torch.nn.ModuleList):
    def forward(self, states):
        return self[states.shape[1] > 30](states)  # one for long sequences, one for short
class Model(transformers.LlamaForCausalLM):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp = Experts(torch.nn.Linear(32, 32) for _ in range(2))
        self.post_init()
"""


def test_experts_that_only_one_rank_uses_keep_their_own_gradients(on, tmp_path):
    exec(OWN_CODE, own := {"__name__": __name__})
    (tmp_path / "own.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = own["Model"](own["Config"](**tiny.SIZES, auto_map=auto_map)).eval()
    (long,), short, _ = lopsided(model)["one long row against many short"]
    steps = [[[[long], short[:1]]]]
    (result, _) = on(2, on_ranks.train, path=tiny.save(tmp_path, model), steps=steps)
    reference.assert_same(result["gradients"][0], reference.gradients(model, [long, short[0]]))


@pytest.mark.parametrize(("size", "shard_size"), LAYOUTS[1:])
def test_clipped_steps_of_several_updates_equal_one_ranks(on, path, size, shard_size):
    optim = {"name": "sgd", "lr": 0.5, "max_grad_norm": 0.1, "weight_decay": 0.01}
    idle = [e._replace(advantage=0.0) for e in BATCH]
    steps = [[BATCH, parts.batch(MODEL, seed=1)], [idle, idle], [BATCH[:2], BATCH]]
    settings = {"optim": optim, "micro_batch_tokens": 30, **UNCHECKED}
    one = Rig(MODEL, **settings)
    expected = [one.learner.step(step, batches) for step, batches in enumerate(steps, 1)]
    shares = [[shared(batch, size) for batch in batches] for batches in steps]
    for result in on(
        size, on_ranks.train, path=path, steps=shares, shard_size=shard_size, **settings
    ):
        reference.assert_same(result["weights"], one.weights(), 1e-5)
        torch.testing.assert_close(result["sampler"], result["weights"], atol=0, rtol=0)
        for step in (0, 2):  # with no gradient, each rank checks a response of its own
            assert result["metrics"][step] == pytest.approx(expected[step], rel=1e-3, abs=1e-5)


def test_sharded_adamw_equals_torchs(on, path):
    optim = {"lr": 1e-2, "weight_decay": 0.1}
    steps = [[shared(BATCH, 3)]] * 3
    (result, *_) = on(3, on_ranks.train, path=path, steps=steps, optim=optim, **UNCHECKED)
    model = copy.deepcopy(MODEL)
    adamw = torch.optim.AdamW(model.parameters(), **optim)
    for gradients in result["gradients"]:
        for name, weight in model.named_parameters():
            weight.grad = gradients[name]
        adamw.step()
    reference.assert_same(result["weights"], dict(model.named_parameters()), 1e-6)


@pytest.mark.parametrize(("size", "shard_size"), [(2, 2), (4, 2)])
def test_non_finite_gradient_on_one_rank_makes_all_skip(on, path, size, shard_size):
    shares = shared(BATCH, size)
    shares[-1].append(BATCH[1]._replace(advantage=math.nan))
    settings = {"shard_size": shard_size, "optim": {"lr": 0.1, "weight_decay": 0.1}}
    for result in on(size, on_ranks.train, path=path, steps=[[shares]], **settings):
        assert result["metrics"][0]["optim/skipped_updates"] == 1
        expected = dict(MODEL.named_parameters())
        torch.testing.assert_close(result["weights"], expected, atol=0, rtol=0)


def test_bfloat16_computes_over_the_exact_float32_weights(on, path):
    steps = [[shared(BATCH, 2)]]
    settings = {"dtype": torch.bfloat16, "micro_batch_tokens": 30}
    (result, _) = on(2, on_ranks.train, path=path, steps=steps, **settings)
    reference.assert_same(result["gradients"][0], reference.gradients(MODEL, BATCH), 0.1)
    assert result["metrics"][0]["logprob_gap/mean"] > 1e-4
    for name, weight in MODEL.named_parameters():
        assert 0 < (result["weights"][name] - weight).abs().max() < 1.2e-6
        assert torch.equal(result["sampler"][name], result["weights"][name].bfloat16())


def test_each_rank_holds_its_share_of_the_state(on, path):
    weights = sum(weight.nbytes for weight in MODEL.parameters())
    for size in (2, 4):
        results = on(size, on_ranks.train, path=path, steps=[[shared(BATCH, size)]])
        assert sum(result["state_bytes"] for result in results) == 3 * weights
        assert max(on(size, on_ranks.resting_bytes, path=path)) < 1.01 * weights / size


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_loading_never_holds_the_whole_model(on, tmp_path, kind, stored):
    model = tiny.model(kind, num_hidden_layers=24)
    size = sum(weight.nbytes for weight in model.parameters())
    path = tiny.save(tmp_path, model.to(stored))
    for peak, kept in on(4, on_ranks.loading_peak, path=path, dtype=torch.float32):
        assert kept == pytest.approx(size / 4, rel=0.01)
        # The profiler counts the mapped file, whose pages are the kernel's, shared by all ranks.
        assert peak - (tmp_path / "model.safetensors").stat().st_size < 0.4 * size


def test_probing_holds_one_layer_at_a_time(on, tmp_path):
    model = tiny.model(num_hidden_layers=4)
    whole, layer = (sum(w.nbytes for w in m.parameters()) for m in (model, model.model.layers[0]))
    assert on(2, on_ranks.opening_peak, path=tiny.save(tmp_path, model)) == [whole - 3 * layer] * 2


def test_head_that_differs_from_the_embedding_is_not_tied(on, tmp_path):
    model = tiny.model()
    batch = parts.batch(model)
    path = tiny.save(tmp_path, model)
    config = tmp_path / "config.json"
    untied, tied = '"tie_word_embeddings": false', '"tie_word_embeddings": true'
    assert untied in config.read_text()
    config.write_text(config.read_text().replace(untied, tied))
    (result, _) = on(2, on_ranks.train, path=path, steps=[[shared(batch, 2)]])
    reference.assert_same(result["gradients"][0], reference.gradients(model, batch))


def test_stale_sampler_on_one_rank_stops_all(on, path):
    shares = shared(BATCH, 2)
    shares[1] = [e._replace(sampler_logprobs=(-1.0,) * len(e.response_ids)) for e in shares[1]]
    with pytest.raises(WorkerError, match="At step 1 the log-probability gap"):
        on(2, on_ranks.train, path=path, steps=[[shares]])


def test_groups_of_a_layout_have_the_time_out_of_all_ranks(on, tmp_path):
    timeout = timedelta(hours=10)

    def timeouts(size, store):
        dist.barrier()
        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
        groups = (
            ParallelDims(size, 2, "cpu", ParallelSizes(tensor=2)).mesh("tensor").get_all_groups()
        )
        cpu = torch.device("cpu")
        return [(group.size(), group._get_backend(cpu).options._timeout) for group in groups]

    wanted = [(2, timeout), (2, timeout), (1, timeout)]
    assert on(4, timeouts, store=tmp_path / "store") == [wanted] * 4
