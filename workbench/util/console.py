"""Text for terminals and notebook cells: sizes, tables and progress bars."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, ClassVar, Literal, NamedTuple

from workbench.errors import WorkbenchError


def size_text(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size:.0f} bytes"


def nats(value: float, sign: str = "") -> str:
    """Three significant digits, in plain decimals while those stay short."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    value = float(f"{value:.3g}")  # So that 0.09996 has the decimals of 0.100.
    if abs(value) < 1e-4:
        return f"{value:{sign}.2e}"
    return f"{value:{sign}.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


class Table(NamedTuple):
    """A table of text. `str` renders it for a terminal, `markup.table` as HTML and `markdown.table` as Markdown."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    words: Sequence[int] = (0,)  # The columns that hold words, and not numbers.

    def __str__(self) -> str:
        cells = [list(self.header), *([str(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def paragraphs(*parts: str | Table | None) -> str:
    """Join text and tables for a terminal. Empty ones are left out."""
    return "\n\n".join(str(part) for part in parts if (part.rows if isinstance(part, Table) else part))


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


class HtmlRepr:
    """Gives a result its notebook display, which lies above it and is imported only when it is asked for."""

    renderer: ClassVar[Callable[[object], str]]  # The package sets it when it is imported.

    def _repr_html_(self) -> str:
        return HtmlRepr.renderer(self)


def html_document(result: object) -> str:
    """Return a result's display as a page of its own."""
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>workbench</title>'
    body = f'<body style="font-family:sans-serif;margin:2em">{HtmlRepr.renderer(result)}</body>'
    return f'<!doctype html>\n<html lang="en">{head}{body}</html>\n'


# Budgets and sizes as people type them.

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate(("kilo", "mega", "giga", "tera"), 1):
    _UNITS |= dict.fromkeys((_prefix[0], f"{_prefix[0]}b", f"{_prefix}byte", f"{_prefix}bytes"), 1000**_power)
    _UNITS |= dict.fromkeys((f"{_prefix[0]}i", f"{_prefix[0]}ib"), 1024**_power)
_BITS = ("bpw", "bit", "bits", "bitsperweight", "bits/weight", "bitsaweight")
_FORM = re.compile(r"([0-9.,]{1,30}(?:e\+?[0-9]{1,2})?)[\s-]*([a-z%/ ]*)")
_THOUSANDS_GAP = re.compile(r"(?<=\d)[\s_'](?=\d{3}(?!\d))")
_EXAMPLES = "Write it like 127300000, 128MB, 14.5GiB, 30% or 5.3bpw."


class Budget(NamedTuple):
    amount: float
    unit: Literal["bytes", "share", "bpw"]


def parse_budget(budget: str | float) -> Budget:
    found = _FORM.fullmatch(_THOUSANDS_GAP.sub("", str(budget).strip().lower()))
    if not found or (unit := found[2].replace(" ", "")) not in (*_UNITS, *_BITS, "%"):
        raise WorkbenchError(f"Cannot read the budget {budget!r}. {_EXAMPLES}")
    number = _number(found[1], budget)
    if number <= 0:
        raise WorkbenchError(f"The budget {budget!r} must be above zero. {_EXAMPLES}")
    if unit == "%":
        return Budget(float(number / 100), "share")
    if unit in _BITS:
        return Budget(float(number), "bpw")
    if number <= 16 and unit in ("", "b"):
        raise WorkbenchError(f"The budget {budget!r} has no clear unit. Write {number}bpw, {number}GB or {number}%.")
    return Budget(int(number * _UNITS[unit]), "bytes")


def _number(text: str, budget: object) -> Decimal:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        readings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise WorkbenchError(f"The comma in the budget {budget!r} is ambiguous. Write {readings}.")
    if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?", text) and not text.startswith("0"):
        text = text.replace(",", "")
    elif re.fullmatch(r"\d{1,3}(\.\d{3})+(\.\d{3}|,\d+)", text):
        text = text.replace(".", "")
    try:
        return Decimal(text.replace(",", "."))
    except ArithmeticError:
        raise WorkbenchError(f"Cannot read the budget {budget!r}. {_EXAMPLES}") from None


def parse_bytes(amount: str | float, option: str) -> int:
    try:
        if (found := parse_budget(amount)).unit == "bytes":
            return int(found.amount)
    except WorkbenchError:
        pass
    raise WorkbenchError(f"Cannot read {option} {amount!r}. Write it like 24GB or 14.5GiB.")


def visible(words: str) -> str:
    """Replace line ends, control characters and marks that turn the direction of text with signs that show."""
    signs = {"\n": "↵", "\t": "⇥"}
    return "".join(signs.get(x) or (x if x.isprintable() else x.encode("unicode_escape").decode()) for x in words)
