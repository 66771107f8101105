"""Data sets on the Hugging Face Hub, named `OWNER/NAME[:CONFIG[:SPLIT]]`."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workbench.errors import TransientError, WorkbenchError, warn

MAX_ROWS = 10_000  # Streamed from the start, since data sets can be terabytes.
MAX_FILE_BYTES = 10**9  # Of pictures and the like in those rows.


def is_data_set(path: Path) -> bool:
    """A Hub id that cannot be meant as a path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", path.as_posix())) and not path.parent.exists()


def data_set_rows(spec: str) -> list[Any]:
    name, config, split = (*spec.split(":"), "", "")[:3]
    try:
        import datasets
    except ImportError:
        raise WorkbenchError(
            f"{spec} is no file or folder. Check the path; for a data set on the Hub, install the `datasets` extra."
        ) from None
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = split or min(splits, key=lambda known: not known.startswith("train"))
        if split in splits:
            # Undecoded: a picture is opened only if its row is drawn, and sound never is.
            rest = iter(splits[split].decode(False) if splits[split].features else splits[split])
            rows = list(_within_bytes(itertools.islice(rest, MAX_ROWS)))
            has_more = next(rest, None) is not None
    except Exception as error:  # Each file format and HTTP client behind `datasets` has errors of its own.
        reason = " ".join(str(error).split()).partition(" Example of usage")[0][:400]
        raise TransientError(
            f"{spec} is no file or folder, and reading it from the Hub failed ({reason}). Check the name, written "
            "OWNER/NAME[:CONFIG[:SPLIT]], and the connection; for a gated data set, run `hf auth login`."
        ) from error
    if split not in splits:
        raise WorkbenchError(f"{name} has no split {split!r}. Use one of {', '.join(splits)}.")
    if has_more:
        warn(f"Windows are drawn from the first {len(rows):,} rows of {spec}. For others, save those to a file.")
    return rows


def _within_bytes(rows: Iterable[Any]) -> Iterator[Any]:
    total = 0
    for row in rows:
        yield row
        if (total := total + _file_bytes(row)) > MAX_FILE_BYTES:
            return


def _file_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_file_bytes, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 0
