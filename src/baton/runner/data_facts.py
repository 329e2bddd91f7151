"""What the model gets of the data, in lines for a person."""

from itertools import groupby

from baton.runner.plan import Plan

_SHOWN_CHARS = 4000


def data_facts(plan: Plan) -> dict[str, str]:
    """Texts are as `repr` has them, so that white space shows and control codes do nothing."""
    if plan.train_conversations:
        facts = {"row": f"{_first_row(plan)!r}, with the loss inside [[ ]]"}
    else:
        first = (plan.train or plan.val)[0]
        facts = {"prompt": repr(_shortened(plan.source.decode(first.token_ids), _SHOWN_CHARS))}
    if plan.unread:
        names = ", ".join(name if name.isprintable() else repr(name) for name in plan.unread)
        facts["unread"] = (
            f"{names:.600}: the model does not see {'these' if plan.unread[1:] else 'this'}. "
            "data.prompt_template can show any column"
        )
    return facts


def _first_row(plan: Plan) -> str:
    example, source = plan.train_conversations[0].examples()[-1], plan.source
    mask = (0,) * len(example.prompt_ids) + example.response_mask
    pairs, text = zip(mask, example.prompt_ids + example.response_ids, strict=True), ""
    for is_trained, run in groupby(pairs, lambda pair: pair[0]):
        decode = source.decode_following if text else source.decode
        part = _shortened(decode([token for _, token in run]), _SHOWN_CHARS // 2)
        text += f"[[{part}]]" if is_trained else part
    return text


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
