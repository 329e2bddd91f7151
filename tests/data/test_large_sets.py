"""What keeps a large data set's start short, and tells the user of it."""

import gc

import injection
import pytest
import tiny

from baton.config import load_config
from baton.data import prompts
from baton.loops.loop import read_sets
from baton.support import progress
from baton.support.retry import wait_until


def test_reading_and_tokenizing_say_how_far_they_are(load, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_S", 0.01)
    caplog.set_level("INFO", "baton")

    def hold(name, line):
        plain, calls = getattr(prompts, name), []

        def held(*arguments):
            calls.append(arguments)
            if len(calls) == 3:
                wait_until(lambda: line in caplog.text, 30, f"It has not said {line}", 0.01)
            return plain(*arguments)

        monkeypatch.setattr(prompts, name, held)

    hold("read_content", "Reading data.train: 2 rows")
    hold("check_has_tokens", "Tokenizing data.train: 2 of 5 rows")
    assert len(load([{"prompt": f"Say {n}."} for n in range(5)]).prompts) == 5


def test_prompts_share_the_objects_of_their_ids(load):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<word{n}>" for n in range(300)])
    rows = [{"prompt": "<word299>"}] * (prompts._BATCH_ROWS + 1)
    first, *_, last = load(rows, tokenizer=tokenizer).prompts
    assert first.token_ids == last.token_ids and max(first.token_ids) > 256
    assert max(first.token_ids) is max(last.token_ids)


def test_no_full_collection_goes_through_the_rows_while_they_are_read(tmp_path):
    settings = {"model.path": tiny.save(tmp_path, tiny.model()), "reward.function": "exact"}
    config = load_config(settings | {"data.train": [{"prompt": "a"}]})
    thresholds = gc.get_threshold()

    def load(*_):
        before = [each["collections"] for each in gc.get_stats()]
        rows = [[] for _ in range(len(gc.get_objects()) + 200_000)]
        young, _, full = (s["collections"] - n for s, n in zip(gc.get_stats(), before, strict=True))
        assert young and not full
        raise KeyError(len(rows))

    with pytest.raises(KeyError):
        read_sets(config, None, load, [], list)
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize(("group_size", "is_spared"), [(8, False), (1024, True)])
def test_only_a_large_run_spares_old_objects_and_only_while_it_lasts(
    tmp_path, group_size, is_spared
):
    settings = {"model.path": tiny.save(tmp_path, tiny.model()), "reward.function": "exact"}
    settings |= {"data.train": [{"prompt": "a", "answer": "b"}], "reward.workers": 0}
    loop = injection.plan_of(settings | {"rollout.group_size": group_size})
    with loop.sparing_collections():
        assert any(each is loop.train for each in gc.get_objects()) != is_spared
    assert not gc.get_freeze_count()
