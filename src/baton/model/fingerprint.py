"""Tell a model by its contents, so that its folder may move."""

from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_64

from baton.config.models import ADAPTER_WEIGHTS, read_adapter

_SAMPLES, _SAMPLE_BYTES = 16, 2**16


def fingerprint(path: str) -> str:
    """A Hub model's name, or a hash of samples from a folder's config and weights."""
    folder = Path(path)
    if not folder.is_dir():
        return path
    if adapter := read_adapter("model.path", path):
        return f"{sample_hash([folder / ADAPTER_WEIGHTS])} on {fingerprint(adapter.base)}"
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return sample_hash([folder / "config.json", *weights])


def sample_hash(files: Iterable[Path]) -> str:
    digest = xxh3_64()
    for name in files:
        size = name.stat().st_size
        with name.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
