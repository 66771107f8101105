"""What a wider menu or another target would give at the same size. It reads no weights, so these are estimates."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from workbench.errors import WorkbenchError, collected_notes
from workbench.schemes.scheme import ALL
from workbench.searching.allocator import Allocator
from workbench.searching.space import Constraints, Space
from workbench.targets.loading import TRANSFORMERS

_ALL_OF_VLLM = "compressed-tensors"
_OTHER_RUNTIMES = ("mlx", "gguf")


class Alternative(NamedTuple):
    options: str  # What to add to the command.
    predicted_kl: float


class Outlook:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator

    def at(self, size: int) -> list[Alternative]:
        """Those that reach down to `size` bytes."""
        return [
            Alternative(options, other.estimate(size))
            for options, other in self._others.items()
            if other.space.smallest.bytes <= size
        ]

    def note(self, size: int, kl: float) -> str | None:
        if not kl or not (found := self.at(size)):
            return None
        others = "; ".join(f"{own:.2g} with {options}" for options, own in found)
        return f"At this size, KL is estimated at {kl:.2g} as it is; {others}."

    @cached_property
    def _others(self) -> dict[str, Allocator]:
        own, found = self._allocator, {}
        for options, constraints in self._menus():
            with suppress(WorkbenchError), collected_notes():  # A target may not take this model, or the pins.
                space = Space(own.sensitivity.as_analysed.layout, constraints, own.space.data_free)
                found[options] = Allocator(space, own.sensitivity, own.rounding)
        return found

    def _menus(self) -> Iterator[tuple[str, Constraints]]:
        space = self._allocator.space
        asked, rules = space.constraints, space.target.rules
        widest = replace(asked, bits=ALL, group_sizes=None)
        if not rules.everything and (rules.name == _ALL_OF_VLLM or len(space.bits) <= len(rules.widths)):
            yield "--bits all", widest
        if not (asked.embedding and rules.name == _ALL_OF_VLLM):
            changes = [f"--target {_ALL_OF_VLLM}"] * (rules.name != _ALL_OF_VLLM)
            changes += ["--bits all"] * (not rules.everything) + ["--embedding"]
            if asked.runtime != TRANSFORMERS:
                yield " ".join(changes), replace(widest, target=_ALL_OF_VLLM, embedding=True)
        for name in () if asked.fp8_cache else _OTHER_RUNTIMES:
            if name != rules.name:
                yield f"--target {name}", Constraints(name, pins=asked.pins)
