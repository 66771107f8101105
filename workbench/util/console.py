"""Text for terminals and notebook cells: sizes, tables and progress bars."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def size_text(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size:.0f} bytes"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextmanager
def progress_bar(label: str, total: float, unit: str, shown: bool) -> Iterator[Any]:
    """A tqdm bar that clears itself."""
    from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        mininterval=0.2 if watched else 30,
        disable=not shown,
    ) as bar:
        yield bar
        bar.total = bar.n  # A notebook takes work that ends early, as trials may, for a failure, and keeps a red bar.
