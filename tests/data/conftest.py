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
