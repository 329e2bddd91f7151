import on_ranks
import pytest


@pytest.fixture(scope="package")
def on(tmp_path_factory):
    """As for other tests, but started once for all these files."""
    with on_ranks.started(tmp_path_factory.mktemp("stores")) as call:
        yield call
