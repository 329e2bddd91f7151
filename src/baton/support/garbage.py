"""Spare a process with many live objects most of the garbage collector's passes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000  # between two passes, where Python's default is 700 or 2,000


@contextmanager
def sparing_collections() -> Iterator[None]:
    """Keep all that exists now, such as modules and rows, out of the passes, and make fewer."""
    if not gc.isenabled() or gc.get_freeze_count():  # the user decides
        yield
        return
    thresholds = gc.get_threshold()
    gc.collect()  # what is frozen is not collected
    gc.freeze()
    gc.set_threshold(max(thresholds[0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
