"""Runs that are given one `checkpoint.dir`, and start before either has saved."""

import json

import pytest

from baton.errors import ConfigError, TrainingError


def test_second_run_is_refused_a_folder_that_is_in_use(run, tmp_path):
    settings, errors = {"checkpoint.dir": tmp_path / "saves", "train.steps": 1}, []

    def start_another():
        with pytest.raises(ConfigError, match="which another run is using") as error:
            run(settings | {"optim.lr": 0.5})
        errors.append(error)

    first = run(settings | {"train.hooks": [start_another]})
    assert errors
    assert len(run(settings | {"output_dir": first.path, "train.steps": 2}).metrics) == 2


def test_run_saves_over_no_other_at_a_url(run, tmp_path):
    settings = {"checkpoint.dir": f"memory://{tmp_path.name}", "train.steps": 1}
    late, other = tmp_path / "late", settings | {"output_dir": tmp_path / "other"}

    def run_another():
        run(other)

    with pytest.raises(TrainingError, match=f"no checkpoint. The run in {tmp_path}/other saves"):
        run(settings | {"output_dir": late, "optim.lr": 0.5, "train.hooks": [run_another]})
    assert (late / "model/config.json").exists()
    assert not json.loads((late / "run.json").read_text())["saved_step"]
    assert len(run(other | {"train.steps": 2}).metrics) == 2
