"""`search`: the best recipe within a budget or for a machine, or the smallest under a cap on KL."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError
from workbench.model.model import AnyModel, base_path
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import Bits
from workbench.schemes.scheme import Pin
from workbench.searching.objectives import ObjectiveLike
from workbench.searching.options import SearchOptions
from workbench.searching.procedure import Search, run_searches, sized_layout
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets import GGUF
from workbench.targets.gguf.sizes import size_named
from workbench.targets.loading import Capability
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
    pruner: Any = None,
    pins: Mapping[str, Pin] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    capability: Capability | None = None,
    runtime: str | None = None,
    head: bool | None = None,
    embedding: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    llama_cpp: PathLike | None = None,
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
            runtime and size become the defaults; otherwise the target is autoround, or gguf for a size by name.
        on_trial: Called with the Optuna study and each finished trial. Returning True ends the search.
        model: The analysed model, if it is no longer where it was.

    Returns:
        A result with `.recipe`, `.size`, `.baselines`, `.study`, `.sensitivity`, `.bytes_per_token`, `.serve`,
        `.alternatives`, `.recipe_of(trial)`, and `.predicted_kl` and `.measured_kl` in nats per token. `.score` is the
        total by the analysis's metric, and under one that is not in nats `.predicted_kl` is None.

    Raises:
        WorkbenchError: If the goal is out of reach, a pin matches no layer, or trials need a model that is not at
            hand or has other weights.

    Example:
        >>> found = wb.search(sens, "6bpw", pins={"layers.0.mlp": 8}, trials=0)
        >>> found.size.bpw <= 6
        True
    """
    given, sensitivity = dict(locals()), Sensitivity.load(sensitivity)
    recipe, fitted = None if start is None else Recipe.load(start), None
    if recipe:
        if trials == 1:
            raise WorkbenchError("A starting recipe is tried as trial 1. Use at least 2 trials, or 0 to compare only.")
        recipe = recipe.changed(
            target=target, fuse=fuse, tensor_parallel=tensor_parallel, capability=capability, runtime=runtime
        )
        given |= {"target": recipe.target, "capability": recipe.capability, "runtime": recipe.runtime}
    elif target is None and size_named(budget):
        given["target"] = GGUF.name
    target = Constraints().changed(given).target
    with sensitivity.opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code, llama_cpp)) as analysed:
        layout = sized_layout(analysed, sensitivity, target, base_path(gguf_base, target))
        if recipe:
            fitted = recipe.fitted(layout, repair=True)
            given["act_bits"] = min(act_bits, fitted.target.rules.act_bits)
            given["embedding"] = embedding or fitted.layout.untied
            if gpu_memory is None:
                given["fp8_cache"] = fitted.layout.fp8_cache
                given["budget"] = fitted.size.bytes if budget is None and max_kl is None else budget
        options = SearchOptions.of(given)
        space = Space(layout, options.constraints, sensitivity.metric).reaching(options.goal.budget)
        return run_searches(analysed, sensitivity, Search(space, options, fitted))[0]
