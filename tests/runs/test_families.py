"""A whole step of each current family, with uneven prompts and turns, against transformers."""

from types import SimpleNamespace

import pytest
import tiny
from plain_update import RANKS, SGD, UNEVEN, assert_update_is_plain, three_turns
from published import MODELS, OF_TOWER, build

pytestmark = pytest.mark.usefixtures("on_cpu")


def cases():
    for name in MODELS:
        marks = [] if name == "qwen3_5" else [pytest.mark.slow]
        yield pytest.param(name, {}, marks=marks, id=name)
        yield pytest.param(name, RANKS, marks=pytest.mark.cluster, id=f"{name}-two-ranks")


@pytest.mark.parametrize(("name", "ranks"), list(cases()))
def test_update_is_plain(run, tmp_path, name, ranks):
    net = build(name)
    path = tiny.save(tmp_path, net)
    result = run(SGD | UNEVEN | ranks | {"model.path": path, "rollout.agent": three_turns})
    trained = type(net).from_pretrained(result.path / "model").named_parameters()
    weights = {key: weight for key, weight in trained if not OF_TOWER.search(key)}
    found = SimpleNamespace(rollouts=result.rollouts, weights=weights)
    assert_update_is_plain(found, path, kind=type(net))
