"""A whole step gives the plain reference's numbers under each `model.kernels`."""

import zlib

import injection
import pytest
import tiny
from plain_update import SGD, assert_update_is_plain


async def three_turns(chat):
    for turn in range(3):
        reply = await chat.generate(max_tokens=9 if turn == 1 else 2)
        chat.add({"role": "user", "content": "no" * (1 + zlib.crc32(reply.text.encode()) % 3)})


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kernels", ["auto", "torch", "triton"])
def test_step_with_windows_turns_and_pauses(run, kernels, tmp_path, tune, monkeypatch, caplog):
    if kernels == "triton":
        pytest.importorskip("triton")
        tune(runs_ahead=True)  # as on a GPU
    path = tiny.save(tmp_path, tiny.model("qwen3", use_sliding_window=True, **tiny.MIXED))
    paused, launched = injection.record_pauses(monkeypatch), injection.record_kernels(monkeypatch)
    settings = {
        "model.path": path,
        "model.kernels": kernels,
        "rollout.agent": three_turns,
        "rollout.max_response_tokens": 45,
        "rollout.cache_mb": 0.019,
        "rollout.group_size": 2,
        "train.micro_batch_tokens": 50,
    }
    result = run(SGD | settings)
    assert paused and {line["turns"] for line in result.rollouts()} == {3}
    assert_update_is_plain(result, path)
    assert "is not used" not in caplog.text
    expected = {"torch": {"GatheredDecode"}, "triton": {"TritonDecode"}, "auto": set()}[kernels]
    assert launched == {*expected, "TritonTree" if kernels == "triton" else "TiledTree"}
