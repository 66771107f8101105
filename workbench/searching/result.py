"""What a search found."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.errors import Wording, WorkbenchError, collected_notes
from workbench.model.machine import Machine
from workbench.recipe.baselines import Baseline
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Provenance
from workbench.recipe.recipe import Recipe, serve_line
from workbench.schemes.roundings import Weighted
from workbench.schemes.scheme import ALL
from workbench.searching.allocator import Allocator, Solution, sharing_note
from workbench.searching.space import Constraints, Space
from workbench.targets.loading import TRANSFORMERS
from workbench.util.console import HtmlRepr, Table, nats, size_text

if TYPE_CHECKING:
    import pandas as pd
    from optuna.trial import FrozenTrial


# What a wider menu or another target would give at the same size. It reads no weights, so these are estimates.

_ALL_OF_VLLM = "compressed-tensors"
_OTHER_RUNTIMES = ("mlx", "gguf")
_CLEARLY_LOWER = 0.8


class Alternative(NamedTuple):
    options: str  # What to add to the command.
    predicted_kl: float


def wider_menu_words(ratio: float, needs: str) -> str:
    return f"At this size, --bits all is estimated to give {ratio:.0%} of this menu's KL. That {needs}."


class AlternativeEstimates:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator

    def at(self, size: int) -> list[Alternative]:
        """Those that reach down to `size` bytes. Only a KL can be scaled to schemes that were not scored."""
        return [
            Alternative(options, other.estimate(size))
            for options, other in self._others.items()
            if other.space.smallest.bytes <= size
        ]

    def wider_menu_ratio(self, size: int) -> float | None:
        """Return the KL with all widths over that with this menu, if it is clearly lower and fewer runtimes load it."""
        own, rules = self._allocator, self._allocator.space.target.rules
        if rules.needs(rules.menu(own.space.bits, own.space.group_sizes)) or not rules.needed_by_all:
            return None
        widest = self._allocator_of(replace(own.space.constraints, bits=ALL, group_sizes=None))
        if not widest or widest.space.smallest.bytes > size or (kl := own.estimate(size)) <= 0:
            return None
        return ratio if (ratio := widest.estimate(size) / kl) < _CLEARLY_LOWER else None

    def note(self, size: int, kl: float, opening: str = "At this size") -> str | None:
        if not (kl and self._allocator.metric.in_nats) or not (found := self.at(size)):
            return None
        others = Wording("; ").join(f"{own:.2g} with " + options for options, own in found)
        return f"{opening}, rough estimates of KL are {kl:.2g} with these options; " + others + "."

    @cached_property
    def _others(self) -> dict[str, Allocator]:
        return {options: found for options, menu in self._menus() if (found := self._allocator_of(menu))}

    def _allocator_of(self, constraints: Constraints) -> Allocator | None:
        own = self._allocator
        with suppress(WorkbenchError), collected_notes():  # A target may not take this model, or the pins.
            if own.metric.in_nats and own.space.target.rules.written:
                space = Space(own.sensitivity.as_analysed.layout, constraints, own.metric)
                return Allocator(space, own.sensitivity, own.rounding)
        return None

    def _menus(self) -> Iterator[tuple[str, Constraints]]:
        space = self._allocator.space
        asked, rules = space.constraints, space.target.rules
        widest = replace(asked, bits=ALL, group_sizes=None)
        if not rules.everything and (rules.name == _ALL_OF_VLLM or len(space.bits) <= len(rules.widths)):
            yield Wording("{bits:all}"), widest
        if not (asked.embedding and rules.name == _ALL_OF_VLLM):
            target = "" if rules.name == _ALL_OF_VLLM else f"{{target:{_ALL_OF_VLLM}}} "
            changes = Wording(target + ("{embedding}" if rules.everything else "{bits:all} {embedding}"))
            if asked.runtime != TRANSFORMERS:
                yield changes, replace(widest, target=_ALL_OF_VLLM, embedding=True)
        for name in () if asked.fp8_cache else _OTHER_RUNTIMES:
            if name != rules.name:
                yield Wording(f"{{target:{name}}}"), Constraints(name, pins=asked.pins)


@dataclass(frozen=True, repr=False)
class SearchResult(Solution, HtmlRepr):
    machine: Machine | None = None
    start: Fitted | None = None
    wider_menu_ratio: float | None = None  # As `run` told it before the rounding.

    @property
    def predicted_kl(self) -> float | None:
        """The prediction as it was before any KL was measured. None under a metric that is not in nats."""
        return self.recipe.facts.predicted_kl

    def recipe_of(self, trial: "FrozenTrial | int") -> Recipe:
        """Return the recipe that a trial of `.study` measured. It may be given by its number."""
        from workbench.searching.multipliers import CostMultipliers
        from workbench.searching.studies import finished_trial

        found, start = finished_trial(self.study, trial), self.start.assignment if self.start else None
        costs = CostMultipliers(self.allocator, self.budget, start, found.distributions).costs(found.params)
        choice = self.allocator.solve(self.budget, costs)
        if choice == self.choice:
            return self.recipe
        kept = self.facts.model_dump(include={"budget", "seed", "gpu_memory", "context"})
        return self.allocator.recipe(choice, Provenance(budget_bytes=self.budget, **kept))

    @cached_property
    def baselines(self) -> list[Baseline]:
        allocator, found = self.allocator, []
        for own in allocator.baselines(self.choice, self.start).at(self.size.bytes):
            with suppress(WorkbenchError):  # Off the menu, it may have no score and none that can be scaled to it.
                score = self.sensitivity.total_kl(own.assignment, allocator.rounding) + allocator.fixed_cost
                found.append(own._replace(predicted_kl=allocator.metric.as_kl(score), score=score))
        return found

    @cached_property
    def notes(self) -> list[str]:
        rules, layout = self.space.target.rules, self.space.layout
        notes = self.space.notes + rules.advice(set(self.assignment.values()), layout)
        notes += filter(None, [rules.why_only_vllm(self.assignment, layout)])
        return notes + list(filter(None, [self.allocator.metric.note]))

    @property
    def serve(self) -> str | None:
        """The command for vLLM, if the search was for a machine."""
        return serve_line(self.recipe, self.space.source)

    @property
    def alternatives(self) -> list[Alternative]:
        """The `.predicted_kl` of the same size under other `.options`, estimated without reading the weights."""
        return self._outlook.at(self.size.bytes)

    @property
    def outcome(self) -> list[str]:
        """Sentences on how the search went, and on what else could be had."""
        facts = self.recipe.facts
        lines = [sharing_note(self.space, self.machine, self.size.bytes)] if self.machine else []
        if self.sensitivity.is_rough(self.recipe.rounding):
            most = self.sensitivity.total_kl(self.assignment, Weighted.name)
            lines.append(
                f"Nothing has been rounded yet, so the prediction is a KL from {self.predicted_kl:.2g} to {most:.2g}: "
                "error feedback gains less where layers are wide and text is short. --trials 1 measures the KL."
            )
        if facts.stopped:
            lines.append(f"The trials stopped early: {facts.stopped}.")
        if facts.objective_value is not None:
            plain = "" if facts.knapsack_value is None else f", against the plain knapsack's {facts.knapsack_value:.4g}"
            lines.append(f"The objective {facts.objective} is {facts.objective_value:.4g}{plain}.")
        outlook = self._outlook.note(self.size.bytes, self.allocator.predict(self.choice))
        return lines + ([outlook] if outlook else [])

    @property
    def remarks(self) -> list[str]:
        """All that is shown below the figures."""
        return [*self.notes, *self.outcome, *filter(None, [self.serve])]

    @cached_property
    def _outlook(self) -> AlternativeEstimates:
        return AlternativeEstimates(self.allocator)

    def stability(self, resamples: int = 30) -> "pd.DataFrame":
        """Return, for each module, the share of resamplings of the calibration text in which its width flips."""
        return self.allocator.stability(self.budget, self.choice, resamples)

    def to_json(self) -> dict[str, Any]:
        baselines = [
            {"name": b.name, **b.size._asdict(), self.allocator.metric.column: b.score} for b in self.baselines
        ]
        settings = {"target": self.recipe.target, "rounding": self.recipe.rounding, "score": self.score}
        serving = {"bytes_per_token": self.bytes_per_token, "serve": self.serve}
        compared = {"baselines": baselines, "alternatives": [other._asdict() for other in self.alternatives]}
        return {**settings, **self.recipe.provenance, **serving, **compared, "notes": self.notes}

    def table(self) -> Table:
        rows = [("this recipe", self.size, self.allocator.predict(self.choice))]
        rows += [(baseline.name, baseline.size, baseline.score or 0.0) for baseline in self.baselines]
        cells = [(name, size_text(size.bytes), f"{size.bpw:.3f}", nats(kl)) for name, size, kl in rows]
        return Table(("recipe", "size", "bits per weight", self.allocator.metric.label), cells)

    def __repr__(self) -> str:
        facts = self.recipe.facts
        lines = [
            f"{self.size}: {self.size.bytes / self.budget:.2%} of the budget, {self.recipe.rounding}",
            str(self.table()),
            f"Each generated token reads {size_text(self.bytes_per_token)} of weights.",
        ]
        if self.measured_kl is not None and facts.trials:
            lines.append(
                f"Measured on confirmation text: KL {self.measured_kl:.4f} (trial {facts.winning_trial} of "
                f"{facts.trials}; the plain knapsack has {facts.knapsack_kl:.4f})."
                + " Predictions are scaled to it."
                * self.allocator.metric.in_nats
            )
        return "\n".join(lines + self.remarks)
