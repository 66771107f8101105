"""The options of a search, read and validated in one place for `run`, `search`, `frontier` and `explore`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError, warn
from workbench.model.machine import Machine
from workbench.model.model import base_path
from workbench.searching.objectives import MEAN, Objective, objective_from
from workbench.searching.space import Constraints
from workbench.targets import GGUF, target_named
from workbench.targets.gguf.sizes import PLAIN, size_named

if TYPE_CHECKING:
    from workbench.searching.studies import OnTrial, Storage

REFINING_TRIALS = 8  # That the explorer adds at a time.


@dataclass(frozen=True)
class Goal:
    budget: str | float | None
    max_kl: float | None = None
    machine: Machine | None = None

    def __post_init__(self) -> None:
        if sum(aim is not None for aim in (self.budget, self.max_kl, self.machine)) != 1:
            raise WorkbenchError(
                "Give either a budget (--budget 128MB), a cap on KL (--max-kl 0.05) or a card (--gpu-memory 24GB)."
            )
        if self.max_kl is not None and not self.max_kl > 0:
            raise WorkbenchError(f"The cap on KL is {self.max_kl}. Give a number of nats above zero.")


@dataclass(frozen=True)
class StudySettings:
    trials: int | None = None  # None: for as long as a gain is in sight.
    seed: int = 0
    storage: Storage = None
    on_trial: OnTrial | None = None
    objective: Objective = MEAN
    sampler: Any = None
    pruner: Any = None
    in_run: bool = False  # Then only the baselines that the verdict needs are rounded for the evaluation.
    in_family: bool = False  # Then one pass rounds for all members, and by default no trial is run.

    def __post_init__(self) -> None:
        if self.trials is not None and self.trials < 0:
            raise WorkbenchError(f"The number of trials is {self.trials}. Give 0 or more.")
        if self.sampler is not None:
            from optuna.samplers import BaseSampler

            if not isinstance(self.sampler, BaseSampler):
                raise WorkbenchError(
                    f"{self.sampler!r} is no Optuna sampler. Give one such as optuna.samplers.RandomSampler()."
                )
        if self.pruner is not None:
            from optuna.pruners import BasePruner

            if not isinstance(self.pruner, BasePruner):
                raise WorkbenchError(
                    f"{self.pruner!r} is no Optuna pruner. Give one such as optuna.pruners.MedianPruner()."
                )
            if not self.objective.reports_steps:
                warn(f"The objective {self.objective.name} is measured in one step, so the pruner ends no trial.")
        if self.trials == 0 and self.steered:
            raise WorkbenchError(
                "Only measured trials can follow an objective, a sampler or a pruner. Leave out --trials 0."
            )
        if self.on_trial is not None and not callable(self.on_trial):
            raise WorkbenchError(f"on_trial is {self.on_trial!r}. Give a function of the study and the trial.")

    @property
    def steered(self) -> bool:
        """Whether the user gave what only trials can follow."""
        return self.objective is not MEAN or self.sampler is not None or self.pruner is not None

    @property
    def open_ended(self) -> bool:
        """Whether the user left it to us how many trials to run."""
        return self.trials is None and not self.steered


@dataclass(frozen=True)
class SearchOptions:
    constraints: Constraints
    goal: Goal
    rounding: str | None = None
    study: StudySettings = field(default_factory=StudySettings)
    base: Path | None = None  # The template, for a target that takes one.

    @classmethod
    def of(cls, given: Mapping[str, Any], usual: Constraints | None = None) -> SearchOptions:
        """Read the arguments of a public function by their names. Constraints that are absent or None stay `usual`."""
        constraints = (usual or Constraints()).changed(given)
        if size_named(given.get("budget")) == PLAIN and target_named(constraints.target) is GGUF:
            constraints = replace(constraints, bits=[8])
        machine = Machine.of(given.get("gpu_memory"), given.get("context"), constraints.tensor_parallel)
        study = {name: given[name] for name in StudySettings.__dataclass_fields__ if given.get(name) is not None}
        study["objective"] = objective_from(given.get("objective", MEAN.name))
        goal = Goal(given.get("budget"), given.get("max_kl"), machine)
        base = base_path(given.get("gguf_base"), constraints.target)
        return cls(constraints, goal, given.get("rounding"), StudySettings(**study), base)
