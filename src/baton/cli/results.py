"""An evaluation's results as a table."""

from collections.abc import Iterator

from baton.loops.evaluation import Results

_HEADER = ("source", "prompts", "metric", "value", "95% interval")


def describe_results(results: Results, samples: int) -> Iterator[str]:
    by_source, rows = results.estimates(), [_HEADER]
    for source, (prompts, estimates) in by_source.items():
        if source is not None and len(by_source) == 2 and prompts == by_source[None][0]:
            continue  # it is the only one
        # Escaped, so that a data file cannot send control codes to the terminal.
        label = ("all" if source is None else repr(source)[1:-1]), f"{prompts:,}"
        rows += [] if estimates else [(*label, "none scored", "", "")]
        for name, (value, interval) in estimates.items():
            bounds = "{:.3f} to {:.3f}".format(*interval) if interval else ""
            rows.append((*label, name.replace("/", " "), f"{value:.3f}", bounds))
            label = "", ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<><><", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    metrics = results.metrics()
    if failed := metrics["val/reward/failed"]:
        left_out = metrics["val/reward/left_out"]
        yield (
            f"{failed:,} of {metrics['val/response/count']:,} rewards failed: "
            f"{failed - left_out:,} count as wrong, and {left_out:,} are left out as outages."
        )
    if cut_off := metrics["val/response/cut_off"]:
        yield f"{cut_off:.1%} of the responses were cut off at rollout.max_response_tokens."
    if not results.has_verdicts:
        yield (
            "There is no pass@k or majority@k, because the reward does not say which responses "
            "are right. Have it return acc beside score, or set eval.pass_reward."
        )
    elif samples > 1 and not results.has_answers:
        yield "There is no majority@k, because the reward returns no answer to vote on as pred."
