"""The date that chat templates print. By the clock, a prompt would change at midnight."""

import json
import re
from datetime import datetime
from functools import lru_cache

DEFAULT_DATE = "2026-12-01"
CLOCK = "strftime_now"
_READING = re.compile(rf"""\b{CLOCK}\(\s*(["'])([^"']*)\1\s*\)""")


@lru_cache(maxsize=8)
def at_date(template: str, date: str = DEFAULT_DATE) -> str:
    """`template` with `date` in place of each look at the clock. Raises ValueError for no date.

    The text is changed since transformers passes no function to a template as a variable.
    """
    return _READING.sub(
        lambda found: json.dumps(datetime.fromisoformat(date).strftime(found[2])), template
    )
