"""Rows from a table that is passed from Python."""

from typing import Any

from baton.errors import ConfigError


def rows_of(key: str, source: Any) -> Any:
    """A table of pandas, Polars, Arrow or `datasets` as a list of rows. Anything else stays."""
    if hasattr(source, "to_dict") and hasattr(source, "iloc") and source.ndim == 2:
        table = source.reset_index() if any(source.index.names) else source
        if len(repeated := table.columns[table.columns.duplicated()]):
            raise ConfigError(f"{key} has the column {repeated[0]!r} twice. Keep one.")
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
    elif hasattr(source, "to_dicts") or hasattr(source, "column_names"):
        if isinstance(source, dict):
            raise ConfigError(f"{key} has the splits {', '.join(source)}. Pass one of them.")
        names = ("to_dicts", "to_pylist", "to_list")
        rows = next((getattr(source, n)() for n in names if hasattr(source, n)), None)
        if rows is None:
            return source
    else:
        return source
    return [{str(name): _plain(value) for name, value in row.items()} for row in rows]


def _plain(value: Any) -> Any:
    """As from Parquet, where such tables come from: without the keys that only other rows have."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    return list(map(_plain, value)) if isinstance(value, list) else value
