"""`frontier`: one study of measured KL against size or bytes read per token, which gives a recipe for any."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
import pandas as pd

from workbench.errors import WorkbenchError
from workbench.model.model import AnyModel
from workbench.recipe.provenance import Provenance, recorded_kl
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import Bits
from workbench.schemes.scheme import Pin
from workbench.searching.allocator import Allocator
from workbench.searching.evaluator import TrialEvaluator, trial_evaluator
from workbench.searching.knapsack import Arrays
from workbench.searching.multipliers import CostMultipliers
from workbench.searching.options import SearchOptions
from workbench.searching.procedure import ensure_scores, rounding_for, sized_layout
from workbench.searching.space import Space
from workbench.searching.studies import (
    Storage,
    ask,
    finished,
    finished_trial,
    open_storage,
    open_study,
    problem_of,
    quiet_optuna,
    stored_multipliers,
)
from workbench.sensitivity.lookup import keep_for_recipes
from workbench.sensitivity.table import Sensitivity
from workbench.targets.loading import OLDEST, Capability
from workbench.util.console import HtmlRepr, Table, nats, parse_bytes, size_text
from workbench.util.files import PathLike
from workbench.util.options import with_shared_options

_PLAIN_POINTS = 6
_AXES = {"size": "bytes", "read": "bytes read per token"}


@dataclass(frozen=True, repr=False)
class Frontier(HtmlRepr):
    study: optuna.Study
    allocator: Allocator
    file_budget: int | None = None  # Set if the study is of bytes read per token, and not of size.

    @property
    def axis(self) -> str:
        """The column of `to_frame` that KL was traded against."""
        return "bytes" if self.file_budget is None else "bytes_per_token"

    @property
    def sensitivity(self) -> Sensitivity:
        return self.allocator.sensitivity

    def to_frame(self) -> pd.DataFrame:
        """One row per trial, along `axis`. `best` marks those that no other beats in both that and KL."""
        best = {trial.number for trial in self.study.best_trials}
        rows = [
            {"trial": t.number, **t.user_attrs, "measured_kl": t.values[1], "best": t.number in best}
            for t in finished(self.study)
        ]
        multipliers, space = self._multipliers, self.allocator.space
        for row, trial in zip(rows, finished(self.study), strict=True):
            if "bytes_per_token" not in row:  # The first release did not record it.
                choice = self.allocator.solve(
                    max(trial.params["budget"], space.smallest.bytes), multipliers.costs(trial.params)
                )
                row["bytes_per_token"] = space.read_per_token(choice)
        settings = self.sensitivity.facts.settings | {"target": space.target.name, "rounding": self.allocator.rounding}
        return pd.DataFrame(rows).sort_values(self.axis, ignore_index=True).assign(**settings)

    @property
    def _multipliers(self) -> CostMultipliers:
        return CostMultipliers(self.allocator, None, stored=stored_multipliers(self.study))

    def recipe_of(self, trial: optuna.trial.FrozenTrial | int) -> Recipe:
        """Return the recipe that a trial of `.study` measured. It may be given by its number."""
        setting = finished_trial(self.study, trial).params
        choice = _solve(self.allocator, self.file_budget, setting["budget"], self._multipliers.costs(setting))
        return self.allocator.recipe(choice, Provenance(budget_bytes=self.file_budget or setting["budget"]))

    def to_json(self) -> dict[str, object]:
        return {"points": self.to_frame().to_dict("records")}

    def recipe(self, budget: str | float) -> Recipe:
        """Return a recipe like the nearest best trial's, with predicted KL scaled to the measured points around it.

        In a study of bytes read per token, `budget` is of those.
        """
        allocator, cap = self.allocator, self.file_budget
        limit = allocator.space.budget_bytes(budget) if cap is None else read_limit(allocator.space, budget)
        nearest = min(self.study.best_trials, key=lambda trial: abs(trial.values[0] - limit))
        choice = _solve(allocator, cap, limit, self._multipliers.costs(nearest.params))
        points = self.to_frame().query(f"{allocator.metric.column} > 0")
        ratios = points["measured_kl"] / points[allocator.metric.column]
        scale = np.interp(limit, points[self.axis], ratios) if len(points) else 1.0
        facts = Provenance(
            budget=str(budget) if cap is None else None,
            budget_bytes=cap or limit,
            trials=len(finished(self.study)),
            predicted_kl=allocator.metric.as_kl(recorded_kl(scale * allocator.predict(choice))),
        )
        return allocator.recipe(choice, facts)

    def table(self) -> Table:
        """Return the trials that no other beats."""
        rows = [
            (
                size_text(p.bytes),
                size_text(p.bytes_per_token),
                f"{p.bpw:.3f}",
                nats(p.measured_kl),
                nats(getattr(p, self.allocator.metric.column)),
            )
            for p in self.to_frame().query("best").itertuples()
        ]
        return Table(
            ("size", "read per token", "bits per weight", "measured KL", self.allocator.metric.label), rows, ()
        )

    def __repr__(self) -> str:
        return f"{self.table()}\nKL is in nats per token, on validation text."


@with_shared_options
def frontier(
    sensitivity: Sensitivity | PathLike,
    bits: Bits | None = None,
    target: str = "autoround",
    *,
    against: str = "size",
    budget: str | float | None = None,
    group_sizes: Sequence[int] | None = None,
    rounding: str | None = None,
    trials: int = 12,
    sampler: Any = None,
    pins: Mapping[str, Pin] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    capability: Capability = OLDEST,
    runtime: str | None = None,
    head: bool | None = None,
    embedding: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    llama_cpp: PathLike | None = None,
    storage: Storage = None,
    model: AnyModel | None = None,
    tokenizer: Any = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Frontier:
    """Measure recipes from the smallest size up to the widest quantized one, in one study of size against KL.

    Args:
        against: "size", or "read" for the bytes of weights that generating a token reads. A mixture of experts
            reads few of its experts, so its speed is far from following its size.
        budget: With against="read", a size that no recipe may exceed.
        trials: Measured trials in the study, at least 2.
        model: The analysed model, if it is no longer where it was.

    Returns:
        A frontier with `.study`, `.to_frame()` in bytes and nats per token, `.recipe_of(trial)`, and `.recipe(budget)`
        for any size.

    Raises:
        WorkbenchError: If the analysis is data-free, or the model is not at hand or has other weights.

    Example:
        >>> curve = wb.frontier(sens, rounding="rtn", trials=2)
        >>> curve.recipe("6bpw").provenance["bpw"] <= 6
        True
    """
    given = dict(locals())
    if trials < 2:
        raise WorkbenchError("A frontier needs at least 2 trials. Raise --trials.")
    if against not in _AXES:
        raise WorkbenchError(f"Cannot study KL against {against!r}. Use 'size' or 'read'.")
    if against == "size" and budget is not None:
        raise WorkbenchError("A study of size spans all budgets. Give yours to .recipe(), or pass against='read'.")
    options = SearchOptions.of(given | {"budget": "100%"})  # The study spans all sizes.
    sensitivity = Sensitivity.load(sensitivity)
    if not sensitivity.text:
        raise WorkbenchError("A frontier is measured on text, and this analysis is data-free. Analyze with text.")
    rounding = rounding_for(rounding, sensitivity)
    hardware = Runtime.of(device, max_memory, trust_remote_code, llama_cpp)
    with quiet_optuna(), sensitivity.opened(model, tokenizer, hardware) as analysed:
        space = Space(
            sized_layout(analysed, sensitivity, target, options.base), options.constraints, sensitivity.metric
        )
        cap = None if against == "size" else space.largest.bytes if budget is None else space.budget_bytes(budget)
        stored = open_storage(storage)
        sensitivity.require_model(analysed)
        allocator = Allocator(space, ensure_scores(analysed, sensitivity, space), rounding)
        keep_for_recipes(allocator.sensitivity, analysed.runtime)
        offered = {layer: set(schemes) for layer, schemes in allocator.space.options().items()}
        with trial_evaluator(analysed, allocator, offered) as evaluator:
            problem = problem_of(sensitivity, space.constraints, rounding) | ({"budget_bytes": cap} if cap else {})
            objectives = [_AXES[against], "KL on validation text"]
            study = open_study(stored, problem, objectives, seed, analysed.runtime.ranks, sampler)
            _run_trials(study, evaluator, trials, cap)
    return Frontier(study, evaluator.allocator, cap)


def read_limit(space: Space, read: str | float) -> int:
    """Return the limit in bytes. One that is too small is refused."""
    limit, least = parse_bytes(read, "--max-read"), space.read_per_token([int(own.argmin()) for own in space.sizes])
    if limit < least:
        raise WorkbenchError(f"With these widths and pins a token reads at least {least:,} bytes. Allow that many.")
    return limit


def _solve(allocator: Allocator, cap: int | None, limit: int, costs: Arrays) -> list[int]:
    return allocator.solve(limit, costs) if cap is None else allocator.solve_with_bandwidth_limit(cap, limit, costs)


def _run_trials(study: optuna.Study, evaluator: TrialEvaluator, trials: int, cap: int | None) -> None:
    allocator, runtime, space = evaluator.allocator, evaluator.runtime, evaluator.allocator.space
    quantized = (
        [size for size, s in zip(d.sizes, d.schemes, strict=True) if s.quantized] or d.sizes for d in space.decisions
    )
    low, high = space.smallest.bytes, space.fixed_bytes + sum(int(max(sizes)) for sizes in quantized)
    if cap:
        low, high = (space.read_per_token(allocator.solve(size)) for size in (low, min(high, cap)))
    multipliers = CostMultipliers(allocator, None, stored=stored_multipliers(study))
    distributions = multipliers.distributions | {"budget": optuna.distributions.IntDistribution(low, max(low, high))}
    # KL falls fastest at small sizes, so the first points are denser there.
    plain = [int(low + (high - low) * share**1.5) for share in np.linspace(0, 1, min(trials, _PLAIN_POINTS))]
    planned = [(multipliers.neutral | {"budget": size}).copy for size in plain]
    with runtime.progress("Searching the frontier", trials, "trial") as bar:
        while len(finished(study)) < trials:
            if trial := ask(study, distributions, planned, trials, runtime.ranks):
                choice = _solve(allocator, cap, trial.params["budget"], multipliers.costs(trial.params))
                size, read = space.size(choice), space.read_per_token(choice)
                figures = {"bytes_per_token": read, allocator.metric.column: allocator.predict(choice)}
                for name, value in (size._asdict() | figures).items():
                    trial.set_user_attr(name, value)
                study.tell(trial, [size.bytes if cap is None else read, evaluator.kl(choice)])
            runtime.ranks.wait()
            bar.update(len(finished(study)) - bar.n)
