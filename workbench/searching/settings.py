"""What a search aims at, and how its study is run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError
from workbench.model.machine import Machine
from workbench.searching.objectives import MEAN, Objective

if TYPE_CHECKING:
    from workbench.searching.studies import OnTrial, Storage

REFINING_TRIALS = 8  # That the explorer adds at a time.


@dataclass(frozen=True)
class Goal:
    budget: str | float | None
    max_kl: float | None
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
    trials: int | None  # None: for as long as a gain is in sight.
    seed: int
    storage: "Storage" = None
    on_trial: "OnTrial | None" = None
    objective: Objective = MEAN
    sampler: Any = None

    def __post_init__(self) -> None:
        if self.trials is not None and self.trials < 0:
            raise WorkbenchError(f"The number of trials is {self.trials}. Give 0 or more.")
        require_sampler(self.sampler)
        if self.trials == 0 and self.steered:
            raise WorkbenchError("Only measured trials can follow an objective or a sampler. Leave out --trials 0.")
        if self.on_trial is not None and not callable(self.on_trial):
            raise WorkbenchError(f"on_trial is {self.on_trial!r}. Give a function of the study and the trial.")

    @property
    def steered(self) -> bool:
        """Whether the user gave what only trials can follow."""
        return self.objective is not MEAN or self.sampler is not None


def require_sampler(sampler: Any) -> None:
    if sampler is not None:
        from optuna.samplers import BaseSampler

        if not isinstance(sampler, BaseSampler):
            raise WorkbenchError(f"{sampler!r} is no Optuna sampler. Give one such as optuna.samplers.RandomSampler().")
