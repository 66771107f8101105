"""`frontier`: one study of size against measured KL, which gives a recipe for any size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
import pandas as pd

from workbench.errors import WorkbenchError
from workbench.model.model import AnyModel, base_path
from workbench.recipe.provenance import Provenance, recorded_kl
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES
from workbench.searching.allocator import Allocation, Allocator
from workbench.searching.evaluator import TrialEvaluator, trial_evaluator
from workbench.searching.knobs import Knobs
from workbench.searching.pricing import priced, rounding_for, sized_layout
from workbench.searching.space import Constraints, Space
from workbench.searching.studies import Storage, ask, finished, open_storage, open_study, problem_of, quiet_optuna
from workbench.sensitivity.cache import keep_for_recipes
from workbench.sensitivity.table import Sensitivity
from workbench.targets.capability import OLDEST, Capability, capability_from
from workbench.util.console import table
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike
from workbench.util.html_repr import HtmlRepr

_PLAIN_POINTS = 6


@dataclass(frozen=True, repr=False)
class Frontier(HtmlRepr):
    study: optuna.Study
    allocator: Allocator

    @property
    def allocation(self) -> Allocation:
        return Allocation(self.allocator, None)

    @property
    def sensitivity(self) -> Sensitivity:
        return self.allocator.sensitivity

    def to_frame(self) -> pd.DataFrame:
        """One row per trial, by size. `best` marks those that no other beats in both size and KL."""
        best = {trial.number for trial in self.study.best_trials}
        rows = [
            {"trial": t.number, **t.user_attrs, "measured_kl": t.values[1], "best": t.number in best}
            for t in finished(self.study)
        ]
        return pd.DataFrame(rows).sort_values("bytes", ignore_index=True)

    def to_json(self) -> dict[str, object]:
        return {"points": self.to_frame().to_dict("records")}

    def recipe(self, budget: str | float) -> Recipe:
        """With the knobs of the nearest best trial, and predicted KL scaled to the measured points around it."""
        allocator, limit = self.allocator, self.allocator.space.budget_bytes(budget)
        nearest = min(self.study.best_trials, key=lambda trial: abs(trial.values[0] - limit))
        choice = allocator.solve(limit, Knobs(allocator, None).costs(nearest.params))
        points = self.to_frame().query("predicted_kl > 0")
        ratios = points["measured_kl"] / points["predicted_kl"]
        scale = np.interp(limit, points["bytes"], ratios) if len(points) else 1.0
        facts = Provenance(
            budget=str(budget),
            budget_bytes=limit,
            trials=len(finished(self.study)),
            predicted_kl=recorded_kl(scale * allocator.predict(choice)),
        )
        return allocator.recipe(choice, facts)

    def __repr__(self) -> str:
        best = self.to_frame().query("best").itertuples()
        rows = [(f"{point.bytes:,}", f"{point.bpw:.3f}", f"{point.measured_kl:.4f}") for point in best]
        return table(("bytes", "bits per weight", "KL measured on validation text"), rows)


@with_shared_options
def frontier(
    sensitivity: Sensitivity | PathLike,
    bits: Sequence[int] | None = None,
    target: str = "autoround",
    *,
    group_sizes: Sequence[int] = DEFAULT_GROUP_SIZES,
    rounding: str | None = None,
    trials: int = 12,
    pins: Mapping[str, int] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    capability: Capability = OLDEST,
    head: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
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
        trials: Measured trials in the study, at least 2.
        model: The analysed model, if it is no longer where it was.

    Returns:
        A frontier with `.study`, `.to_frame()` in bytes and nats per token, and `.recipe(budget)` for any size.

    Raises:
        WorkbenchError: If the analysis is data-free, or the model is not at hand or has other weights.

    Example:
        >>> curve = wb.frontier(sens, rounding="rtn", trials=2)
        >>> curve.recipe("6bpw").provenance["bpw"] <= 6
        True
    """
    if trials < 2:
        raise WorkbenchError("A frontier needs at least 2 trials. Raise --trials.")
    sensitivity = Sensitivity.load(sensitivity)
    constraints = Constraints(
        target=target, bits=bits, group_sizes=group_sizes, pins=pins or {},
        fuse=fuse, tensor_parallel=tensor_parallel, head=head, act_bits=act_bits,
        capability=capability_from(capability),
    )  # fmt: skip
    if sensitivity.statistics.data_free:
        raise WorkbenchError("A frontier is measured on text, and this analysis is data-free. Analyze with text.")
    rounding, runtime = rounding_for(rounding, sensitivity), Runtime.of(device, max_memory, trust_remote_code)
    with quiet_optuna(), sensitivity.opened(model, tokenizer, runtime) as analysed:
        space = Space(sized_layout(analysed, sensitivity, target, base_path(gguf_base, target)), constraints)
        stored = open_storage(storage)
        sensitivity.require_model(analysed)
        allocator = Allocator(space, priced(analysed, sensitivity, space), rounding)
        keep_for_recipes(allocator.sensitivity, analysed.runtime)
        options = {layer: set(schemes) for layer, schemes in allocator.space.options().items()}
        with trial_evaluator(analysed, allocator, options) as evaluator:
            problem = problem_of(sensitivity, constraints, rounding)
            study = open_study(stored, problem, ["bytes", "KL on validation text"], seed, analysed.runtime.ranks)
            _run_trials(study, evaluator, trials)
    return Frontier(study, evaluator.allocator)


def _run_trials(study: optuna.Study, evaluator: TrialEvaluator, trials: int) -> None:
    allocator, runtime, space = evaluator.allocator, evaluator.runtime, evaluator.allocator.space
    quantized = (
        [size for size, s in zip(d.sizes, d.schemes, strict=True) if s.quantized] or d.sizes for d in space.decisions
    )
    low, high = space.smallest.bytes, space.fixed_bytes + sum(int(max(sizes)) for sizes in quantized)
    knobs = Knobs(allocator, None)
    distributions = knobs.distributions | {"budget": optuna.distributions.IntDistribution(low, high)}
    # KL falls fastest at small sizes, so the first points are denser there.
    plain = [int(low + (high - low) * share**1.5) for share in np.linspace(0, 1, min(trials, _PLAIN_POINTS))]
    planned = [(knobs.neutral | {"budget": size}).copy for size in plain]
    with runtime.progress("Searching the frontier", trials, "trial") as bar:
        while len(finished(study)) < trials:
            if trial := ask(study, distributions, planned, trials, runtime.ranks):
                choice = allocator.solve(trial.params["budget"], knobs.costs(trial.params))
                size = space.size(choice)
                for name, value in {**size._asdict(), "predicted_kl": allocator.predict(choice)}.items():
                    trial.set_user_attr(name, value)
                study.tell(trial, [size.bytes, evaluator.kl(choice)])
            runtime.ranks.wait()
            bar.update(len(finished(study)) - bar.n)
