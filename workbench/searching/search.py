"""`search`: the best recipe within a budget or for a machine, or the smallest under a cap on KL."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError
from workbench.model.machine import Machine
from workbench.model.model import AnyModel, base_path
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import Bits
from workbench.searching.objectives import Goal, ObjectiveLike, StudySettings, objective_from
from workbench.searching.procedure import search_space, sized_layout
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets.loading import OLDEST, Capability, capability_from, runtime_from
from workbench.util.files import PathLike
from workbench.util.options import with_shared_options

if TYPE_CHECKING:
    from workbench.searching.studies import OnTrial, Storage


@with_shared_options
def search(
    sensitivity: Sensitivity | PathLike,
    budget: str | float | None = None,
    bits: Bits | None = None,
    target: str | None = None,
    *,
    max_kl: float | None = None,
    gpu_memory: str | int | None = None,
    context: int | None = None,
    group_sizes: Sequence[int] | None = None,
    rounding: str | None = None,
    trials: int | None = None,
    objective: ObjectiveLike = "mean",
    sampler: Any = None,
    pins: Mapping[str, int] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    capability: Capability | None = None,
    runtime: str | None = None,
    head: bool = False,
    embedding: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    start: Recipe | PathLike | None = None,
    storage: "Storage" = None,
    on_trial: "OnTrial | None" = None,
    model: AnyModel | None = None,
    tokenizer: Any = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> SearchResult:
    """Give each fused group a width and a group size, within `budget` or `gpu_memory`, or under `max_kl`.

    Trial 0 is the exact knapsack on predicted KL. Trials are measured on validation text, and the best replaces
    trial 0 only if it also wins on fresh text. Ctrl-C keeps the trials that have finished.

    Args:
        start: A recipe or another tool's config, to compare with and to try as trial 1. Its target, capability,
            runtime and size become the defaults; otherwise the target is autoround.
        on_trial: Called with the Optuna study and each finished trial. Returning True ends the search.
        model: The analysed model, if it is no longer where it was.

    Returns:
        A result with `.recipe`, `.size`, `.baselines`, `.study`, `.sensitivity`, `.bytes_per_token`, `.serve`,
        `.alternatives`, and `.predicted_kl` and `.measured_kl` in nats per token.

    Raises:
        WorkbenchError: If the goal is out of reach, a pin matches no layer, or trials need a model that is not at
            hand or has other weights.

    Example:
        >>> found = wb.search(sens, "6bpw", pins={"layers.0.mlp": 8}, trials=0)
        >>> found.size.bpw <= 6
        True
    """
    sensitivity, given = Sensitivity.load(sensitivity), None
    settings: dict[str, Any] = {"fuse": fuse, "tensor_parallel": tensor_parallel, "runtime": runtime_from(runtime)}
    recipe = None if start is None else Recipe.load(start).changed(target=target, capability=capability, **settings)
    target, capability = (recipe.target, recipe.capability) if recipe else (target or "autoround", capability)
    if recipe and trials == 1:
        raise WorkbenchError("A starting recipe is tried as trial 1. Use at least 2 trials, or 0 to compare only.")
    study = StudySettings(trials, seed, storage, on_trial, objective_from(objective), sampler)
    machine, base = Machine.of(gpu_memory, context, tensor_parallel), base_path(gguf_base, target)
    with sensitivity.opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as analysed:
        layout = sized_layout(analysed, sensitivity, target, base)
        if recipe:
            given, settings["runtime"] = recipe.fitted(layout, repair=True), recipe.runtime
            act_bits = min(act_bits, given.target.rules.act_bits)
            budget = given.size.bytes if budget is None and max_kl is None and not machine else budget
            embedding = embedding or given.layout.untied
            settings["fp8_cache"] = () if machine else given.layout.fp8_cache
        goal = Goal(budget, max_kl, machine)
        constraints = Constraints(
            target=target, bits=bits, group_sizes=group_sizes, pins=pins or {}, head=head, act_bits=act_bits,
            embedding=embedding,
            capability=OLDEST if capability is None else capability_from(capability), **settings,
        )  # fmt: skip
        space = Space(layout, constraints, sensitivity.statistics.data_free)
        return search_space(analysed, sensitivity, space, goal, rounding, study, given)
