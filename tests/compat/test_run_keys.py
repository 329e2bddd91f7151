"""verl's keys for a run's folder, rows and rewards."""

import pytest

from baton.compat.translate import translate


@pytest.mark.parametrize("empty", ["", "''", "null"])
def test_an_empty_folder_is_the_default_one_with_a_note(empty):
    made = translate([f"trainer.default_local_dir={empty}", "trainer.experiment_name=mine"])
    assert made.settings["output_dir"] == "checkpoints/verl_examples/mine"
    assert made.config().checkpoint.dir == made.config().output_dir
    assert any("default_local_dir is empty" in note for note in made.notes)
