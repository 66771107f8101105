"""What a search found."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench.recipe.baselines import Baseline
from workbench.recipe.recipe import Recipe
from workbench.searching.allocator import Allocation, Allocator
from workbench.sensitivity.table import Sensitivity
from workbench.targets.sizes import Size
from workbench.util.console import table
from workbench.util.html_repr import HtmlRepr

if TYPE_CHECKING:
    import optuna
    import pandas as pd


@dataclass(frozen=True, repr=False)
class SearchResult(HtmlRepr):
    recipe: Recipe
    study: "optuna.Study | None"  # None when no trials were run.
    baselines: list[Baseline]
    size: Size
    notes: list[str]
    allocator: Allocator
    choice: list[int]

    @property
    def allocation(self) -> Allocation:
        return Allocation(self.allocator, self.choice)

    @property
    def sensitivity(self) -> Sensitivity:
        """The analysis, with what the search measured of its rounding: it now predicts more closely."""
        return self.allocator.sensitivity

    @property
    def budget(self) -> int:
        """In bytes."""
        return self.recipe.facts.budget_bytes or self.size.bytes

    @property
    def predicted_kl(self) -> float:
        return self.recipe.facts.predicted_kl or 0.0

    @property
    def measured_kl(self) -> float | None:
        """On the confirmation text."""
        return self.recipe.facts.measured_kl

    def stability(self, resamples: int = 30) -> "pd.DataFrame":
        """For each module, the share of resamplings of the calibration text in which its width flips."""
        return self.allocator.stability(self.budget, self.choice, resamples)

    def to_json(self) -> dict[str, Any]:
        baselines = [{"name": b.name, **b.size._asdict(), "predicted_kl": b.predicted_kl} for b in self.baselines]
        settings = {"target": self.recipe.target, "rounding": self.recipe.rounding}
        return {**settings, **self.recipe.provenance, "baselines": baselines, "notes": self.notes}

    def __repr__(self) -> str:
        facts = self.recipe.facts
        rows = [("this recipe", self.size, self.allocator.predict(self.choice))]
        rows += [(baseline.name, baseline.size, baseline.predicted_kl or 0.0) for baseline in self.baselines]
        cells = [(name, f"{size.bytes:,}", f"{size.bpw:.3f}", f"{kl:.4f}") for name, size, kl in rows]
        lines = [
            f"{self.size}: {self.size.bytes / self.budget:.2%} of the budget, {self.recipe.rounding}",
            table(("recipe", "bytes", "bits per weight", "predicted KL"), cells),
        ]
        if self.measured_kl is not None:
            lines.append(
                f"Measured on confirmation text: KL {self.measured_kl:.4f} (trial {facts.winning_trial} of "
                f"{facts.trials}; the plain knapsack has {facts.knapsack_kl:.4f}). Predictions are scaled to it."
            )
        return "\n".join(lines + self.notes)
