"""A user's stream of rows: a generator, a streamed data set, or a source that hears feedback."""

import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any

from baton.config.data_values import FromPython, plain_value, table_rows
from baton.errors import BatonError, ConfigError, DataError
from baton.support.callables import load_object
from baton.support.plugins import Parameters
from baton.support.progress import counting
from baton.support.randomness import keeping_random_state, random_state, seed_all, set_random_state

log = logging.getLogger(__name__)

_MOST_VALIDATION_ROWS = 10_000  # beyond which a stream is taken for an endless one
_SEEDS = {"data.val": 2**31 - 1}  # so that one function can give training and held-out rows
_STATE = ("state_dict", "load_state_dict")
_HEARD = ("row", "rewards", "step")
_END = object()


class RowStream:
    """Reads only the rows that are asked for. At its end it starts again, if it can."""

    def __init__(
        self, entry: str | FromPython, key: str, label: str, seed: int, place: int = 0
    ) -> None:
        self.label, self._seed, self._key = label, seed, f"{key}/{place}/{seed}"
        self._random: list[Any] | None = None  # the global generators, as its code has them
        self._given = load_object(entry, key) if isinstance(entry, str) else entry.value
        self.is_function = callable(self._given) and not isinstance(self._given, Iterable)
        self._epoch = self._position = 0  # the rows of this epoch so far
        with self._calling():
            seed_all(f"{self._key}/0")
            self._source: Any = self._opened()
        self.kind = type(self._source).__qualname__
        self._rows: Iterator[Any] | None = None
        # The state that `datasets` gives leaves out the rows in a shuffle's buffer.
        self._is_dataset = hasattr(self._source, "features") and hasattr(self._source, "set_epoch")
        self.has_state = all(hasattr(self._source, n) for n in _STATE) and not self._is_dataset
        self.has_feedback = hasattr(self._source, "feedback")
        if self.has_feedback:
            self._heard = _checked(self._source.feedback, _HEARD, f"The feedback of {label}")
        if self.has_state and self.is_function and "epoch" in Parameters.of(self._given).names:
            raise ConfigError(
                f"{label} has a state, so it is made only once. In place of the argument epoch, "
                "give it a method set_epoch(epoch)."
            )
        if self.has_feedback and not self.has_state:
            raise ConfigError(
                f"{label} has feedback, so a checkpoint must hold what it has heard. Give it the "
                "methods state_dict() and load_state_dict(state)."
            )

    @property
    def is_fixed(self) -> bool:
        """Whether it is a whole set of rows after all, such as a list."""
        kinds = {kind.__name__ for kind in type(self._source).__mro__}
        is_lazy = isinstance(self._source, Iterator) or kinds & {"IterableDataset", "DataLoader"}
        return isinstance(self._source, Sized) and not (is_lazy or self.has_state)

    def take(self, count: int | None, *, repeats: bool = True) -> list[Any]:
        """Copies of the next rows. There are fewer only where it has ended."""
        rows: list[Any] = []
        with self._calling():
            while len(rows) != count:
                if (row := self._next()) is not _END:
                    rows.append(self._copy(row))
                elif not (repeats and self._position and self._can_repeat):
                    break
                else:
                    self._begin(self._epoch + 1)
        return rows

    def feedback(self, row: Any, rewards: list[float], step: int) -> None:
        with self._calling():
            offered = zip(_HEARD, (deepcopy(row), rewards, step), strict=True)
            self._source.feedback(**self._heard.bind(dict(offered)))

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self._epoch, "position": self._position}
        if self.has_state:
            with self._calling():
                state["own"] = deepcopy(self._source.state_dict())
            state["random"] = self._random
            if kind := unstorable(state["own"]):
                raise DataError(
                    f"The state_dict() of {self.label} holds a {kind}, and a checkpoint holds no "
                    "pickles. Give numbers, text, bytes, arrays, and lists or dicts of these."
                )
        return state

    def restore(self, state: Mapping[str, Any], keep: int) -> list[Any]:
        """By its own state, or else by reading up to the same place, whose last rows it gives."""
        epoch, position = state["epoch"], state["position"]
        with self._calling():
            if self.has_state and "own" in state:
                self._begin(epoch)
                self._source.load_state_dict(deepcopy(state["own"]))
                set_random_state(state["random"])
                self._position = position
                return []
            if epoch != self._epoch or position < self._position:
                if not self._can_repeat:
                    log.warning("%s cannot go back, so it goes on with its next row.", self.label)
                    return []
                self._begin(epoch)
            skipped = takewhile(
                lambda row: row is not _END, (self._next() for _ in range(self._position, position))
            )
            with counting(f"Skipping the rows that {self.label} gave before", skipped) as each:
                return [self._copy(row) for row in each if self._position > position - keep]

    def _copy(self, row: Any) -> Any:
        return plain_value(row) if self._is_dataset else deepcopy(row)

    @property
    def _can_repeat(self) -> bool:
        return self._is_made_anew or not isinstance(self._source, Iterator)

    @property
    def _is_made_anew(self) -> bool:
        return self.is_function and not self.has_state

    def _begin(self, epoch: int) -> None:
        self._epoch, self._position, self._rows = epoch, 0, None
        if not self.has_state:
            seed_all(f"{self._key}/{epoch}")
        if self._is_made_anew:
            self._source = self._opened()
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def _next(self) -> Any:
        if self._rows is None:
            self._rows = iter(self._source)
        row = next(self._rows, _END)
        self._position += row is not _END
        return row

    def _opened(self) -> Any:
        source = self._given
        if self.is_function:
            offered = {"seed": self._seed, "epoch": self._epoch}
            parameters = _checked(source, tuple(offered), self.label)
            named = {name: offered[name] for name in parameters.names if name in offered}
            source = source(**{n: v for n, v in named.items() if n not in parameters.fixed})
        source = table_rows(self.label, source)
        if isinstance(source, Sized) and not isinstance(source, Iterable):  # as torch's Dataset
            source = [source[place] for place in range(len(source))]  # type: ignore[index]
        if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
            raise ConfigError(
                f"{self.label} gives a {type(source).__name__}, and no rows. Have it yield a dict "
                "for each row, or return a list or an iterable of them."
            )
        return source

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A resume repeats what it draws from the global generators, whatever else uses them."""
        with naming_failure(self.label), keeping_random_state():
            if self._random:
                set_random_state(self._random)
            yield
            self._random = random_state()


@contextmanager
def naming_failure(label: str) -> Iterator[None]:
    """Turn what the user's code raises into a `DataError` with its first frames."""
    try:
        yield
    except BatonError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
        text = traceback.format_list(theirs[:4]) + traceback.format_exception_only(error)
        raise DataError(f"{label} has failed:\n{''.join(text).rstrip()}") from error


def _checked(function: Any, offered: tuple[str, ...], name: str) -> Parameters:
    parameters = Parameters.of(function)
    if parameters.is_async:
        raise ConfigError(f"{name} is async. Define it with `def`; it has a thread of its own.")
    if missing := parameters.missing(offered):
        raise ConfigError(
            f"{name} requires the argument {missing}, but only {', '.join(offered)} are on offer. "
            "Rename it, or give it a default."
        )
    return parameters


def fixed_rows(entry: str | FromPython, key: str, label: str, most: int | None) -> list[Any]:
    """An entry's rows where a whole set is needed, as for validation, whatever `train.seed` is."""
    if isinstance(entry, FromPython) and (isinstance(entry.value, list) or entry.first):
        return entry.first or entry.value
    stream, limit = (
        RowStream(entry, key, label, _SEEDS.get(key, 0)),
        f"data.max_{key.removeprefix('data.')}_rows",
    )
    if stream.has_feedback:
        raise ConfigError(
            f"{label} has feedback, which a fixed set of rows would never hear. It can only be in "
            "the data.train of `baton train`, without data.max_train_rows."
        )
    is_endless = not (most or stream.is_fixed)
    if is_endless and key == "data.train":
        raise ConfigError(
            f"{label} is a stream, but this command needs all its rows at once. Set {limit}, or "
            "give a list."
        )
    rows = stream.take(_MOST_VALIDATION_ROWS + 1 if is_endless else most, repeats=False)
    if is_endless and len(rows) > _MOST_VALIDATION_ROWS:
        raise ConfigError(
            f"{label} is a stream of over {_MOST_VALIDATION_ROWS:,} rows, which may never end. Set "
            f"{limit}."
        )
    if isinstance(entry, FromPython):
        entry.first = rows
    return rows


def unstorable(value: Any) -> str | None:
    """The type of the first part of `value` that a checkpoint cannot hold."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return next(filter(None, map(unstorable, value)), None)
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # NumPy's or torch's
        return None if getattr(value.dtype, "kind", "f") in "biufc" else f"{value.dtype} array"
    is_plain = value is None or isinstance(value, int | float | str | bytes)
    return None if is_plain else type(value).__name__
