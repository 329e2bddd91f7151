"""Write the table of families in docs/models.md from the code. `make docs` runs this."""

import sys
from collections import defaultdict
from copy import deepcopy
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig

from baton.model.architectures import architecture_of, why_not_fast
from baton.parallel.plan import why_not_split

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
import published  # noqa: E402
import tiny  # noqa: E402

PAGE = ROOT / "docs/models.md"
MARK = "<!-- `make docs` writes the rest of this page from src/baton/model/architectures. -->\n"
AXES = ("tensor", "sequence", "expert")


def configs() -> dict[str, list[PreTrainedConfig]]:
    """By model type, those of the fast path that the tests compare with transformers."""
    found = defaultdict(list)
    small = [(kind, tiny.SIZES | own) for kind, own in tiny.FAST]
    for kind, own in (*small, *published.MODELS.values()):
        given = {key: deepcopy(value) for key, value in own.items() if value is not ...}
        if not why_not_fast(config := AutoConfig.for_model(kind, **given)):
            found[kind].append(config)
    return found


def cells(config: PreTrainedConfig) -> list[bool]:
    family, reasons = architecture_of(config), why_not_split(config)
    has = config.get_text_config() is not config, family.recurrent, family.latent_attention
    return [*map(bool, has), *(not reasons[axis] for axis in AXES)]


def page() -> str:
    rows = defaultdict(list)
    for kind, own in sorted(configs().items()):
        rows[tuple(map(any, zip(*map(cells, own), strict=True)))].append(f"`{kind}`")
    lines = ["| Model types | Path | With | FSDP2 | Tensor | Sequence | Expert |", "|---" * 7 + "|"]
    for row in sorted(rows, key=lambda row: (row[:3], row[5], not row[3])):
        parts = zip(("towers", "recurrent layers", "latent attention"), row, strict=False)
        has = ", ".join(name for name, is_so in parts if is_so).capitalize()
        layouts = " | ".join("Yes" if is_so else "" for is_so in row[3:])
        lines.append(f"| {', '.join(rows[row])} | Fast | {has} | Yes | {layouts} |")
    lines.append("| Any other | Batched, or else plain | | Yes | | | |")
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return written + MARK + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
