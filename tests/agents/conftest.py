from functools import partial

import pytest
import scripted
import tiny


@pytest.fixture(scope="session")
def play(tmp_path_factory):
    return partial(scripted.play, tiny.save(tmp_path_factory.mktemp("model")))
