"""Check that a rollout's images still lie where its spans say, after a user has had it."""

from itertools import groupby

from baton.model.processor import Processor
from baton.records import Images, Rollout, TokenIds, keyed

_FROM_TOKENS = Rollout.from_tokens((), ()).prompt.origin
_LEAST_RUN = 4  # of image tokens: fewer may have been typed or sampled


def span_fault(rollout: Rollout, processor: Processor) -> str | None:
    """What the rollout has that is wrong, if anything."""
    prompt, mask = rollout.prompt, rollout.response_mask
    if (prompt.images or rollout.images) and processor.refusal:
        return f"an image, but {processor.refusal}"
    for name, ids, spans in (
        ("prompt_ids", rollout.prompt_ids, prompt.images),
        ("response_ids", rollout.response_ids, rollout.images),
    ):
        if spans and (place := _first_misfit(ids, spans, processor)) is not None:
            return (
                f"an image whose tokens are not all at {name}[{place}:], as they were cut or "
                "moved, or are another model's"
            )
    for span in rollout.images:
        if any(mask[span.start : span.end]):
            return f"1 in response_mask[{span.start}:{span.end}], which are an image's tokens"
        if any(span.start < restart < span.end for restart in rollout.restarts):
            return "a restart within an image"
    if prompt.origin == _FROM_TOKENS and not processor.refusal:
        response = zip(keyed(rollout.response_ids, rollout.images), mask, strict=True)
        given = [*keyed(prompt.token_ids, prompt.images), *(-1 if m else t for t, m in response)]
        runs = (len(list(run)) for token, run in groupby(given) if token == processor.token)
        if max(runs, default=0) >= _LEAST_RUN:
            return "an image's tokens without the image, which render and sample would keep"
    return None


def _first_misfit(ids: TokenIds, spans: Images, processor: Processor) -> int | None:
    end, token = 0, processor.token
    for span in spans:
        own = processor.expansion(span.image.width, span.image.height).ids
        inner = own[own.index(token) : len(own) - own[::-1].index(token)]
        places = [span.start + n for n, each in enumerate(inner) if each == token]
        is_whole = places == [place for run in span.runs for place in range(*run)]
        if span.start < end or not is_whole or tuple(ids[span.start : span.end]) != inner:
            return span.start
        end = span.end
    return None
