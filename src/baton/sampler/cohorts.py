"""Sequences that decode together in a model's own cache, and the probe of what that cache allows.

No padding ever goes through the model. A prompt is filled in alone or with others of its length,
and only the finished caches are joined. A recurrent state is then exact as it is. Keys get zeros
on their left, which the model must mask, and it must take its positions as they are given.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from baton.device.memory import upload
from baton.model import Policy
from baton.model.architectures import INEXACT_CACHES
from baton.model.batched_images import row_inputs
from baton.model.batched_path import CACHE_NAMES, cache_argument
from baton.model.configs import context_tokens, first_setting
from baton.records import Images, TokenIds
from baton.sampler import own_cache
from baton.sampler.own_cache import NO_LAYOUT, Cache, Layout

logger = logging.getLogger(__name__)

_LENGTHS = (1, 21)  # of the probe's prompts
_STEPS = 3
_EQUAL = 1e-3  # a gap that no way of decoding needs to beat
_WIDEST = 2**17


@dataclass(frozen=True, slots=True)
class Decoding:
    """What the probe has shown a model's own cache to be good for."""

    has_cache: bool = False  # or each token reruns its whole sequence
    has_rows: bool = True  # that can be selected and joined
    takes_positions: bool = False
    takes_mask: bool = True
    argument: str = ""  # by which the model takes its cache
    is_given: bool = False  # a new cache, as the model returns none of its own
    in_layers: tuple[tuple[nn.Module, str], ...] = ()  # attributes that are part of the cache
    layout: Layout = NO_LAYOUT
    padded_width: int = 0  # the most tokens in a cache whose rows have uneven lengths
    token_bytes: int = 0
    state_bytes: int = 0  # for each row, beside its tokens

    def bytes_of(self, rows: int, width: int) -> int:
        return rows * (self.state_bytes + width * self.token_bytes)


class Cohort:
    """Rows of one cache. They end at the same place, so the shorter ones begin with padding."""

    def __init__(self, policy: Policy, decoding: Decoding, rows: int, width: int) -> None:
        self._policy, self._decoding = policy, decoding
        self.lengths, self.width = [width] * rows, width
        self._shifts = [0] * rows  # what each one's images add to its positions
        self.cache: Cache = {}

    @classmethod
    def filled(
        cls,
        policy: Policy,
        decoding: Decoding,
        contexts: Sequence[TokenIds],
        images: Sequence[Images] = (),
    ) -> tuple[Self, Tensor]:
        """A cohort of keyed contexts of one length, and the logits that follow them."""
        ids = upload(contexts, policy.device)
        cohort = cls(policy, decoding, *ids.shape)
        if decoding.is_given:
            cohort.cache = {decoding.argument: DynamicCache(config=policy.model.config)}
        with row_inputs(policy, ids, images, is_sampling=True) as inputs:
            logits = cohort._pass(attention_mask=torch.ones_like(ids), **inputs.arguments)
        if any(inputs.shifts) and decoding.has_cache and not decoding.takes_positions:
            raise policy.encoder.refusal("its cache takes no positions")
        cohort._shifts = inputs.shifts
        return cohort, logits

    @property
    def is_padded(self) -> bool:
        return min(self.lengths) < self.width

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Add a token to each row, and give the float32 logits that follow, [rows, vocab]."""
        device = self._policy.device
        ids, positions, shifts = upload([tokens, self.lengths, self._shifts], device)[:, :, None]
        inputs = {"position_ids": positions + shifts} if self._decoding.takes_positions else {}
        if self._decoding.takes_mask:
            columns = torch.arange(self.width + 1, device=device)
            inputs["attention_mask"] = (columns >= self.width - positions).long()
        self.lengths, self.width = [length + 1 for length in self.lengths], self.width + 1
        return self._pass(input_ids=ids, **inputs)

    def select(self, rows: list[int]) -> None:
        """Keep these rows, which may repeat, and drop the padding that all of them have."""
        if rows != list(range(len(self.lengths))):
            own_cache.select(self.cache, len(self.lengths), upload(rows, self._policy.device))
            self.lengths = [self.lengths[row] for row in rows]
            self._shifts = [self._shifts[row] for row in rows]
            self.resize(max(self.lengths))

    def resize(self, width: int) -> None:
        if width != self.width:
            own_cache.resize(self.cache, self._decoding.layout, width)
            self.width = width

    def outline(self) -> Any:
        return own_cache.outline(self.cache, len(self.lengths), self._decoding.layout)

    def join(self, others: Sequence[Self]) -> None:
        """Take over the rows of cohorts with the same outline."""
        width = max(cohort.width for cohort in (self, *others))
        for cohort in (self, *others):
            cohort.resize(width)
        own_cache.join([cohort.cache for cohort in (self, *others)], len(self.lengths))
        self.lengths += [length for cohort in others for length in cohort.lengths]
        self._shifts += [shift for cohort in others for shift in cohort._shifts]

    def _pass(self, **inputs: Tensor) -> Tensor:
        policy, has_cache = self._policy, self._decoding.has_cache
        assert policy.split
        places = self._decoding.in_layers
        for (layer, name), state in zip_longest(places, self.cache.pop("in_layers", ())):
            setattr(layer, name, state)
        output = policy.split.with_last_logits(
            policy.model, use_cache=has_cache, **inputs, **self.cache
        )
        if has_cache and not self._decoding.is_given:  # transformers may have renamed it
            name = next(name for name in CACHE_NAMES if name in output)
            self.cache = {self._decoding.argument: output[name]}
        if places:
            self.cache["in_layers"] = [getattr(layer, name) for layer, name in places]
        return output.logits[:, -1].float()


@torch.no_grad()
def probe_decoding(policy: Policy, cache_bytes: int) -> Decoding:
    """The most that the model's cache can do and still give the logits of a whole pass."""
    probe = _Probe(policy)
    usual = Decoding(True, argument=cache_argument(policy.model), in_layers=_layers_states(policy))
    ways = [
        replace(usual, takes_positions=positions, takes_mask=mask, is_given=is_given)
        for is_given, mask, positions in product((False, True), (True, False), (True, False))
        if policy.model.config.model_type not in INEXACT_CACHES
    ]
    if not (decoding := probe.best(ways[:4]) or probe.best(ways[4:])):
        return Decoding()
    short, long = (probe.filled(decoding, length).cache for length in _LENGTHS)
    one, two, many = map(own_cache.size_of, (short, probe.filled(decoding, 2).cache, long))
    # Sliding windows are counted as if they kept every token.
    token = max(two - one, (many - one) // (_LENGTHS[1] - _LENGTHS[0]), 0)
    decoding = replace(decoding, token_bytes=token, state_bytes=max(one - token, 0))
    if policy.path == "plain" or not _holds(probe.in_rows, decoding):
        return replace(decoding, has_rows=False)
    if not (layout := own_cache.layout_of(short, long, _LENGTHS)):
        return decoding
    padded = replace(decoding, layout=layout)
    if not _holds(probe.uneven, padded):
        return decoding
    config = policy.model.config.get_text_config(decoder=True)
    widest = min(
        # Up to that many tokens, sparse attention takes them all, whatever its keys say.
        _WIDEST if _holds(probe.reads_all, padded) else first_setting(config, "index_topk") or 0,
        context_tokens(config) or _WIDEST,
        cache_bytes // 2 // max(token, 1),  # padding takes two rows
        # Llama 4 scales queries from this column on, by less than bfloat16 would show.
        (first_setting(config, "floor_scale") or _WIDEST + 1) - 1,
    )
    while widest > _LENGTHS[1] + _STEPS and not _holds(probe.far_padded, padded, widest):
        widest //= 4
    return replace(padded, padded_width=widest) if widest > _LENGTHS[1] + _STEPS else decoding


def _layers_states(policy: Policy) -> tuple[tuple[nn.Module, str], ...]:
    """RecurrentGemma's layers keep their own."""
    names = ("conv1d_state", "recurrent_states")
    return tuple((each, n) for each in policy.model.modules() for n in names if n in vars(each))


def _holds(check: Callable[..., bool], *arguments: Any) -> bool:
    try:
        return check(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any failure means the same: do without
        logger.debug("The model's cache failed the check %s: %r", check.__name__, error)
        return False


class _Probe:
    """Decodes parts of two sequences in several ways, and compares that with their whole passes."""

    def __init__(self, policy: Policy) -> None:
        self._policy, count = policy, _LENGTHS[1] + _STEPS
        self._rows = [policy.probe(*range(step, step * count, step))[-count:] for step in (3, 5)]
        self._expected = [policy.plain_logits(row) for row in self._rows]
        self._noise = 0.0  # the gap that rounding alone has left

    def filled(self, decoding: Decoding, length: int, *which: int) -> Cohort:
        contexts = [self._rows[n][:length] for n in which or (0,)]
        return Cohort.filled(self._policy, decoding, contexts)[0]

    def best(self, ways: list[Decoding]) -> Decoding | None:
        """The first that is about as exact as any. In bfloat16, a wrong one may agree too."""
        gaps = []
        for way in ways:
            self._noise = 0.0
            if _holds(self.alone, way):
                gaps.append((way, self._noise))
                if self._noise < _EQUAL:
                    break
        least = min((gap for _, gap in gaps), default=0)
        near = (pair for pair in gaps if pair[1] <= 2 * least + _EQUAL)
        found, self._noise = next(near, (None, 0.0))
        return found

    def alone(self, decoding: Decoding) -> bool:
        return all(self._is_exact(self.filled(decoding, length), [0]) for length in _LENGTHS)

    def in_rows(self, decoding: Decoding) -> bool:
        """The other cohort comes in between, which shows any state that the layers keep."""
        cohort = self.filled(decoding, _LENGTHS[1], 0, 1)
        late = self.filled(decoding, _LENGTHS[1] - 1)
        late.select([0, 0, 0])
        late.advance([self._rows[0][late.width]] * 3)
        cohort.join([late])
        cohort.select([1, 3, 0, 1])
        self.filled(decoding, 2, 0, 0, 0, 0)
        return self._is_exact(cohort, [1, 0, 0, 1])

    def uneven(self, decoding: Decoding) -> bool:
        cohort = self.filled(decoding, _LENGTHS[0])
        cohort.join([self.filled(decoding, _LENGTHS[1], 1), self.filled(decoding, 6, 1)])
        if not self._is_exact(cohort, [0, 1, 1]):
            return False
        cohort.select([2, 0])
        return self._is_exact(cohort, [1, 0])

    def reads_all(self, decoding: Decoding) -> bool:
        """Of a part that the logits do not depend on yet, no short probe can prove the padding.

        Sparse attention has such keys, by which it chooses tokens once there are thousands.
        """
        for paths in own_cache.kinds_of(decoding.layout):
            cohort = self.filled(decoding, _LENGTHS[1])
            own_cache.spoil(cohort.cache, paths)
            if not cohort.advance(self._rows[0][-1:]).isnan().any():
                return False
        return True

    def far_padded(self, decoding: Decoding, width: int) -> bool:
        """Much padding shows cheaply what a model does only at length, if it counts columns."""
        found = []
        for columns in (_LENGTHS[1] + 1, width - _STEPS):
            cohort = self.filled(decoding, _LENGTHS[1])
            cohort.resize(columns)
            found.append(self._decoded(cohort, [0])[0])
        if not own_cache.has_width(cohort.cache, decoding.layout, width):
            return False
        least = 1e-5 if self._policy.dtype == torch.float32 else 0.02
        return self._policy.gap(*found) <= max(3 * self._noise, least)

    def _is_exact(self, cohort: Cohort, which: list[int]) -> bool:
        found, expected = self._decoded(cohort, which)
        if not all(map(self._policy.agree, found, expected)):
            return False
        if not cohort.is_padded:
            self._noise = max(self._noise, self._policy.gap(found, expected))
        return True

    def _decoded(self, cohort: Cohort, which: list[int]) -> tuple[Tensor, Tensor]:
        """Logits and those of the whole passes, [rows, steps, vocab]."""
        starts = list(zip(which, cohort.lengths, strict=True))
        found = [
            cohort.advance([self._rows[n][start + step] for n, start in starts])
            for step in range(_STEPS)
        ]
        expected = [self._expected[n][start : start + _STEPS] for n, start in starts]
        return torch.stack(found, 1), torch.stack(expected)
