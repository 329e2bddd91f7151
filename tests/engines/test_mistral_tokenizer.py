"""vLLM brings mistral-common along, whose tokenizer transformers would then prefer."""

import shutil
from importlib.resources import files

import pytest
import tiny
from transformers import AutoTokenizer

from baton.config import ModelConfig
from baton.model import ModelSource
from baton.rewards.classifier import ClassifierSource


@pytest.mark.vllm
def test_mistral_keeps_its_chat_template(tmp_path):
    path = tiny.save(tmp_path, tiny.model("mistral"))
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    assert type(AutoTokenizer.from_pretrained(path)).__name__ == "MistralCommonBackend"
    policy = ModelSource.open(ModelConfig(path=path)).tokenizer
    for tokenizer in (policy, ClassifierSource(path, False).tokenizer()):
        assert tokenizer.chat_template == tiny.TEMPLATE
        assert tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
