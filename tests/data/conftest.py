import pytest
import tiny

from baton.config import DataConfig
from baton.data import load_prompts


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def load(tokenizer, tmp_path, monkeypatch):
    """Load a source, with a fresh folder as the working directory."""
    monkeypatch.chdir(tmp_path)

    def load(source, *, tokenizer=tokenizer, max_tokens=None, key="data.train", **settings):
        config = DataConfig(train=source, **settings)
        return load_prompts(source, config, tokenizer, max_tokens, key)

    return load


@pytest.fixture
def load_file(load, tmp_path):
    """Write a file byte for byte, and return its prompts."""

    def load_file(name, data, **settings):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return load(name, **settings).prompts

    return load_file


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    # The library reads its environment once, and may have been imported already.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    return datasets
