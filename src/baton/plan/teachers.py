"""The teachers of a run, and which of them reads a row."""

from collections.abc import Mapping

from baton.config import AlgorithmConfig
from baton.data.columns import Row, is_blank, lookup
from baton.errors import DataError, suggestion
from baton.records import Prompt


def teacher_paths(algorithm: AlgorithmConfig) -> dict[str, str]:
    """Each teacher's model by its role. One that serves several values is named for the first."""
    if not isinstance(teachers := algorithm.teacher, Mapping):
        return {"teacher": teachers} if teachers else {}
    firsts = {path: value for value, path in sorted(teachers.items(), reverse=True)}
    return dict(sorted((f"teacher[{value}]", path) for path, value in firsts.items()))


def teacher_of(algorithm: AlgorithmConfig, prompt: Prompt) -> str:
    """The role of the one that reads this row's responses."""
    if not isinstance(teachers := algorithm.teacher, Mapping):
        return "teacher"
    key = algorithm.teacher_key
    value = lookup(Row(prompt.origin, dict(prompt.columns)), key)
    if is_blank(value):
        raise DataError(
            f"The row at {prompt.origin} has no {key}, by which algorithm.teacher chooses its "
            "teacher. Add that column, or name another in algorithm.teacher_key."
        )
    if (path := teachers.get(str(value))) is None:
        raise DataError(
            f"The row at {prompt.origin} has the {key} {str(value)!r:.80}, for which "
            f"algorithm.teacher has no model.{suggestion(str(value), teachers)} It has "
            f"{', '.join(teachers)}. Add one, or take such rows out."
        )
    return next(role for role, own in teacher_paths(algorithm).items() if own == path)
