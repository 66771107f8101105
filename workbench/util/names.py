"""Module names: our pattern language, other tools' regexes, and short forms of long lists."""

import difflib
import fnmatch
import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

import regex

from workbench.errors import WorkbenchError

REGEX_SECONDS = 1.0
MAX_REGEX_LENGTH = 100_000
_RANGE = re.compile(r"\[(\d{1,9}(-\d{1,9})?,)*\d{1,9}(-\d{1,9})?\]")

Matcher = Callable[[str], bool]


def is_plain(pattern: str) -> bool:
    return not any(character in pattern for character in "*?[")


def path_matcher(pattern: str) -> Matcher:
    """Match a run of whole path parts: `layers.1` is not `layers.10`, and `gate` is not `gate_proj`.

    A part may be a glob (`*_proj`) or a range (`[0-3,7]`), so printed ranges can be pasted back.
    """
    if is_plain(pattern):
        return lambda name: f".{pattern}." in f".{name}."
    tests = [_part_matcher(part) for part in pattern.split(".")]

    def matches(name: str) -> bool:
        parts = name.split(".")
        starts = range(len(parts) - len(tests) + 1)
        return any(all(test(parts[start + i]) for i, test in enumerate(tests)) for start in starts)

    return matches


def _part_matcher(pattern: str) -> Matcher:
    if not _RANGE.fullmatch(pattern.replace(" ", "")):
        return lambda part: fnmatch.fnmatchcase(part, pattern)
    spans = [[int(end) for end in span.split("-")] for span in pattern.replace(" ", "")[1:-1].split(",")]
    return lambda part: _is_index(part) and any(span[0] <= int(part) <= span[-1] for span in spans)


def _is_index(part: str) -> bool:
    return part.isdecimal() and len(part) < 10


def regex_matcher(pattern: str, anchored: bool = False) -> Matcher:
    """A regex from another tool's file, under a time limit for all names together."""
    too_slow = WorkbenchError(f"The pattern {pattern[:200]!r} takes too long to match. Simplify it.")
    if len(pattern) > MAX_REGEX_LENGTH or _unrolled(pattern) > MAX_REGEX_LENGTH:
        raise too_slow
    try:
        re.compile(pattern)  # The other tools use `re`; `regex` is here for its timeout.
        compiled = regex.compile(pattern)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        raise WorkbenchError(f"The pattern {pattern[:200]!r} is not a valid regex ({error}). Fix it.") from None
    find, left = compiled.match if anchored else compiled.search, REGEX_SECONDS

    def matches(name: str) -> bool:
        nonlocal left
        with suppress(TimeoutError):  # Only slow names are timed: the clock costs more than a usual match.
            return find(name, timeout=0.001) is not None
        began = time.thread_time()
        try:
            return find(name, timeout=max(left, 0)) is not None
        except TimeoutError:
            raise too_slow from None
        finally:
            left -= time.thread_time() - began

    return matches


def _unrolled(pattern: str) -> int:
    """About how long a regex is once `x{3}` is written out as `xxx`, which compiling does, beyond any timeout."""
    lengths, last = [0], 0  # Of each open group, and of what a count would repeat.
    for count, token in re.findall(r"\{(\d+)(?:,\d*)?\}|(\\.|\[(?:\\.|[^\]\\]){1,200}\]|.)", pattern, re.DOTALL):
        if token == "(":
            lengths.append(0)
            continue
        if count:
            last *= max(int(count[:12]) - 1, 0)
        else:
            last = lengths.pop() if token == ")" and lengths[1:] else 1
        lengths[-1] += last
    return sum(lengths)


def no_match_error(pattern: str, names: Iterable[str]) -> WorkbenchError:
    length = pattern.count(".") + 1
    split = (name.split(".") for name in names)
    runs = {".".join(parts[i : i + length]) for parts in split for i in range(len(parts))}
    nearest = difflib.get_close_matches(pattern[:200], sorted(runs)[:20_000], n=1, cutoff=0.0)
    hint = f" The nearest name is {nearest[0]!r}." if nearest else ""
    return WorkbenchError(f"{pattern!r} matches no layer.{hint} `workbench inspect` lists the layers.")


def natural_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def ranges(names: Iterable[str]) -> list[str]:
    """Fold names that differ in a number: `model.layers.[0-29].mlp.down_proj`."""
    rows = [tuple(name.split(".")) for name in dict.fromkeys(names)]
    for position in reversed(range(max(map(len, rows), default=0))):
        numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in rows:
            if position < len(row) and _is_index(row[position]):
                numbers[(*row[:position], "", *row[position + 1 :])].append(int(row[position]))
            else:
                numbers[row] = []
        rows = [
            (*row[:position], _spans(found), *row[position + 1 :]) if found else row for row, found in numbers.items()
        ]
    return [".".join(row) for row in rows]


def _spans(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return "[" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "]"


def brief(names: Iterable[str], most: int = 4) -> str:
    """Ranges for a message, cut short when there are many."""
    folded = ranges(names)
    return ", ".join(folded[:most]) + (f" and {len(folded) - most} more" if folded[most:] else "")
