"""Where a job's time went, and how often each stage ran the model."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from workbench.util.console import Table

OTHER = "Everything else"


class Stage(NamedTuple):
    """A pass takes as many tokens through all blocks as the calibration text has."""

    name: str
    seconds: float
    forward: float  # Passes.
    backward: float


class StageMeter:
    """A stage is the work under one progress bar, without that under the bars within it."""

    def __init__(self) -> None:
        self._names, self._since = [OTHER], time.monotonic()
        self._seconds: dict[str, float] = {}
        self._tokens = Counter[tuple[str, bool]]()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._settle()
        self._names.append(name)
        try:
            yield
        finally:
            self._settle()
            self._names.pop()

    def count(self, tokens: int, backward: bool) -> None:
        """Count the tokens that one block has taken."""
        self._tokens[self._names[-1], backward] += tokens

    def stages(self, tokens: int, blocks: int) -> list[Stage]:
        """Return the stages so far, with passes of this many tokens and blocks."""
        self._settle()

        def passes(name: str, backward: bool) -> float:
            return round(self._tokens[name, backward] / max(1, tokens * blocks), 2)

        names = sorted(self._seconds, key=OTHER.__eq__)
        return [Stage(name, round(self._seconds[name], 1), passes(name, False), passes(name, True)) for name in names]

    def _settle(self) -> None:
        name, earlier, self._since = self._names[-1], self._since, time.monotonic()
        self._seconds[name] = self._seconds.get(name, 0.0) + self._since - earlier


def stage_table(stages: Sequence[Stage]) -> Table:
    whole = Stage(
        "All", sum(x.seconds for x in stages), sum(x.forward for x in stages), sum(x.backward for x in stages)
    )
    listed = [*stages, whole] if stages else []
    rows = [(own.name, f"{own.seconds:,.0f}", f"{own.forward:.1f}", f"{own.backward:.1f}") for own in listed]
    return Table(("stage", "seconds", "forward passes", "backward passes"), rows)
