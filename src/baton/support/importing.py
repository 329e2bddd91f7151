"""Import torch and transformers without the garbage collector's passes over their objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """They would find next to nothing, and take a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this makes all objects old, without a pass over them
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
