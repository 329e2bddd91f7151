"""The model's own processor, which says what tokens an image becomes and prepares its pixels."""

import inspect
from collections import Counter
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

from PIL import Image
from transformers import PROCESSOR_MAPPING, PreTrainedConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from baton.errors import ConfigError, DataError, suggestion
from baton.images import ImageRef
from baton.model.files import ModelFiles
from baton.model.pretrained import has_own_code, has_towers
from baton.records import TokenIds

_KEY = "model.processor_kwargs"
_CLASSES_KEPT = 4096
# Their count of an image's patches decides its tokens, so most sizes need no trial of their own.
_COUNTING = ("Qwen2VLImage", "Idefics3Image", "SmolVLMImage")


class Expansion(NamedTuple):
    """What the processor writes in place of an image's placeholder."""

    text: str
    ids: TokenIds
    features: int  # those of the ids that are `Processor.token`


class Processor:
    """Nothing is loaded before the first image. Errors speak of `key`."""

    def __init__(
        self,
        files: ModelFiles,
        config: PreTrainedConfig,
        tokenizer: Any,
        options: dict[str, Any],
        key: str,
    ) -> None:
        self._files, self._config, self._tokenizer = files, config, tokenizer
        self._options, self._key = options, key
        self._expansions: dict[Any, Expansion] = {}

    @cached_property
    def refusal(self) -> str | None:
        """Why the model takes no images, or None if it does."""
        model, config = f"the model at {self._key} ({self._files.path})", self._config
        if not has_towers(config):
            return f"{model} takes text only. Name a vision-language model"
        if has_own_code(config) or type(config) not in PROCESSOR_MAPPING or self.token is None:
            return f"baton cannot give images to {model}. Name one that docs/images.md lists"
        if not self._files.sizes().keys() & {IMAGE_PROCESSOR_NAME, PROCESSOR_NAME}:
            return f"{model} has no {IMAGE_PROCESSOR_NAME}. Save its processor beside it"
        return None

    @cached_property
    def token(self) -> Any:
        """The id whose embedding an image's features replace."""
        return getattr(self._config, "image_token_id", None)

    @property
    def placeholder(self) -> str:
        """What a chat template prints for an image, and the processor expands."""
        return str(self.own.image_token)

    @cached_property
    def inline(self) -> str:
        """The placeholder with the tokens that the family's template puts around it."""
        ends = (getattr(self._config, f"vision_{end}_token_id", None) for end in ("start", "end"))
        first, last = ("" if end is None else self._tokenizer.decode([end]) for end in ends)
        return first + self.placeholder + last

    @cached_property
    def own(self) -> Any:
        """transformers' processor, without its parts for video and sound and their packages."""
        if self.refusal:
            raise ConfigError(f"There is an image, but {self.refusal}.")
        try:
            return self._load()
        except ConfigError:
            raise
        except Exception as error:  # each processor has errors of its own
            raise ConfigError(
                f"Cannot load the processor of {self._key}={self._files.path}, which prepares its "
                f"images. Check its files and {_KEY}.\n{type(error).__name__}: {error!s:.600}"
            ) from error

    def expansion(self, width: int, height: int) -> Expansion:
        """That of any image of this size. A size that the processor refuses is a `DataError`."""
        images = self.own.image_processor
        try:
            kind: Any = (width, height)
            if type(images).__name__.startswith(_COUNTING):
                kind = images.get_number_of_image_patches(height, width, {})
            elif getattr(images, "do_pan_and_scan", True) in (None, False):  # Gemma 3
                kind = ()
            if kind not in self._expansions:
                if len(self._expansions) == _CLASSES_KEPT:
                    self._expansions.clear()
                inputs = self._process(Image.new("RGB", (width, height), "white"))
                self._expansions[kind] = self._expansion(tuple(inputs["input_ids"][0].tolist()))
        except (ValueError, ZeroDivisionError) as error:
            raise DataError(
                f"the model's processor refuses an image of {width} x {height} pixels ({error}). "
                "Resize or remove it."
            ) from None
        return self._expansions[kind]

    def inputs(self, image: ImageRef) -> dict[str, Any]:
        """The model's arguments for a text that is this image alone, as tensors."""
        return self._process(image.open())

    def _process(self, image: Image.Image) -> dict[str, Any]:
        settings = {"add_special_tokens": False, "return_tensors": "pt"}
        return dict(self.own(text=[self.placeholder], images=[[image]], **settings))

    def _expansion(self, ids: TokenIds) -> Expansion:
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        again = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if tuple(again) != ids or self.token not in ids:
            raise ConfigError(
                f"The processor of {self._key}={self._files.path} writes tokens for an image that "
                "do not fit its tokenizer and config. Save all three from one model."
            )
        return Expansion(text, ids, Counter(ids)[self.token])

    def _load(self) -> Any:
        base, place = PROCESSOR_MAPPING[type(self._config)], {"revision": self._files.commit}
        stored, _ = base.get_processor_dict(self._files.path, **place)
        parts = base.get_attributes()
        names = {*inspect.signature(base.__init__).parameters} - {"self", "kwargs", *parts}
        own = {name: value for name, value in self._options.items() if name not in names}
        # By its module, as transformers 5.17's top-level name asks for torchvision.
        images = AutoImageProcessor.from_pretrained(self._files.path, **place, **deepcopy(own))
        known = {*images.valid_kwargs.__annotations__, *names}
        if unknown := min(own.keys() - known, default=None):
            raise ConfigError(
                f"{_KEY} has {unknown}, which {type(images).__name__} does not take."
                f"{suggestion(unknown, known)}"
            )
        if any(images.size.get(edge) != size for edge, size in own.get("size", {}).items()):
            raise ConfigError(
                f"{_KEY} has size, but the model's min_pixels and max_pixels override it. Set them."
            )
        settings = {n: value for n, value in (stored | self._options).items() if n in names}
        given = {"image_processor": images, "tokenizer": deepcopy(self._tokenizer)}  # it may add
        unchecked = type(base.__name__, (base,), {"check_argument_for_proper_class": _any_part})
        return unchecked(**dict.fromkeys(parts) | given | settings)


def _any_part(*_: Any) -> None:
    """A processor would refuse None for the parts that it goes without."""
