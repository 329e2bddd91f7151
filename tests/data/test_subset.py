"""Which rows `data.max_train_rows` keeps."""

import json

import numpy as np
import pytest

from baton.config import DataConfig
from baton.data.columns import Columns
from baton.data.images import RowImages
from baton.errors import ConfigError


@pytest.fixture
def files(tmp_path):
    for name, numbers in (("a", range(6)), ("b", range(6, 10))):
        rows = (json.dumps({"prompt": str(n)}) for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    return [str(tmp_path / f"{name}.jsonl") for name in "ab"]


def kept(source, most, **settings):
    config = DataConfig(max_train_rows=most, **settings)
    reader = RowImages(config, Columns(config), "data.train")
    numbers = [int(row.columns["prompt"]) for row in reader.read(source)]
    assert reader.entries == [int(n >= 6) for n in numbers]
    return numbers


def test_first_goes_through_the_files_in_order(files):
    assert (kept(files, 4), kept(files, 4, subset="first")) == ([0, 1, 6, 7], [0, 1, 2, 3])


@pytest.mark.parametrize("seed", [None, 7])
def test_random_keeps_the_rows_that_verl_draws(files, seed):
    drawn = np.random.default_rng(seed or 0).choice(10, size=4, replace=False)
    assert kept(files, 4, subset="random", subset_seed=seed) == sorted(drawn)
    assert kept(files, 11, subset="random", subset_seed=seed) == list(range(10))


def test_a_stream_has_no_subset():
    with pytest.raises(ConfigError, match=r"data\.train has a stream"):
        kept("tasks.py:sums", 4, subset="random")
