"""Send a user's function to another process, which may not have the user's files."""

import io
import marshal
import pickle
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from baton.support.callables import is_importable

_EVERYWHERE = {"baton", "torch", *sys.stdlib_module_names}


def dumps(value: Any) -> bytes:
    """Pickle for a worker, with the code itself wherever the worker could not import it."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class ByValue(list[Any]):
    """A list that any pickler sends as `dumps` does, since a user's objects may be in it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (dumps(list(self)),)


def _is_everywhere(module: str | None) -> bool:
    """It spares a search of the import path, for what is pickled with each group."""
    return (module or "").partition(".")[0] in _EVERYWHERE


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType | type) and not _is_everywhere(value.__module__):
            module = sys.modules.get(value.__module__)
            # cloudpickle takes any module in sys.modules for importable, even one loaded by path.
            if module and getattr(module, "__file__", None) and not is_importable(module):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)
