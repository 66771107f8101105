"""`run`: the whole job in one call."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from workbench.checkpoint.opening import ModelLike
from workbench.display.card.publishing import require_hub_ids
from workbench.display.card.writing import model_card
from workbench.errors import WorkbenchError, explaining_full_disk, warn
from workbench.evaluation.family import Family, member_id
from workbench.evaluation.report import Report
from workbench.model.machine import Machine
from workbench.model.model import base_path, opened
from workbench.pipeline.job import RECIPE, Job, Order
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import Bits
from workbench.searching.objectives import ObjectiveLike, objective_from
from workbench.searching.settings import Goal, StudySettings
from workbench.searching.space import Constraints
from workbench.searching.together import named_members
from workbench.targets import target_named
from workbench.targets.capability import OLDEST, Capability, capability_from
from workbench.targets.loading import runtime_from
from workbench.text.documents import Text
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, as_path

STUDY_FILE = "study.db"


@with_shared_options
@explaining_full_disk()
def run(
    model: ModelLike,
    budget: str | float | Sequence[str | float] | None = None,
    *,
    out: PathLike,
    recipe: Recipe | PathLike | Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    max_kl: float | None = None,
    gpu_memory: str | int | None = None,
    context: int | None = None,
    text: Text | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    own_samples: int | None = None,
    target: str | Sequence[str] | None = None,
    bits: Bits | None = None,
    group_sizes: Sequence[int] | None = None,
    rounding: str | None = None,
    trials: int | None = None,
    objective: ObjectiveLike = "mean",
    sampler: Any = None,
    pins: Mapping[str, int] | None = None,
    fuse: bool = True,
    tensor_parallel: int | None = None,
    capability: Capability | None = None,
    runtime: str | None = None,
    head: bool = False,
    embedding: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    eval_text: Text | None = None,
    tasks: Sequence[str] = (),
    task_limit: int | None = None,
    base_model: str | None = None,
    repo_id: str | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> Report | Family:
    """Analyze, search, quantize, evaluate and write the model card. The same call again resumes it.

    Args:
        budget: Bytes (127300000, "128MB", "14.5GiB"), a share of the 16-bit size ("30%") or bits per weight
            ("5.3bpw"); or a list of those, for a family.
        out: The folder for `sensitivity.npz`, `study.db`, `recipe.json`, `checkpoint/` and `report.json`. In a family
            each member has a folder for the last three, such as `gguf-5bpw/`.
        recipe: Replay this in place of a search: anything that `Recipe.load` takes. Options that are left at None
            are then its own.
        seq_len: Tokens per window. By default 256.
        target: "autoround" (the default), "compressed-tensors", "mlx", "modelopt" or "gguf"; or a list of those, for
            a family with each at each budget.
        trials: Measured trials to run. By default up to 24; in a family none, although prices are measured.
        eval_text: Text to evaluate on. By default, the part of the calibration text that was set aside.

    Returns:
        The `Report`, with KL in nats per token. For a list of budgets or targets, a `Family` of reports.

    Raises:
        WorkbenchError: As the stages do. Mistakes in the budget, the menu and `out` are found before the analysis,
            and so is another run into `out`.

    Example:
        >>> report = wb.run(model, "6bpw", out="out/run", samples=4, seq_len=32, rounding="rtn", trials=0)
        >>> report.checkpoint.name
        'checkpoint'
    """
    folder, several = as_path(out, "the path of a folder to write"), _is_list(budget) or _is_list(target)
    targets, budgets = _listed(target), _listed(budget)
    asked = Calibration.asked(samples, seq_len, seed, own_samples)
    if recipe is not None:
        searching: dict[str, object] = {"budget": budget, "max_kl": max_kl, "gpu_memory": gpu_memory, "bits": bits}
        searching |= {
            "context": context,
            "group_sizes": group_sizes,
            "trials": trials,
            "sampler": sampler,
            "pin": pins or None,
        }
        searching |= {"head": head or None, "embedding": embedding or None, "act_bits": act_bits != 16 or None}
        _require_no_search(searching | {"objective": objective != "mean" or None}, several)
        replayed = Recipe.load(recipe).changed(
            target=targets[0], rounding=rounding, fuse=None if fuse else False, tensor_parallel=tensor_parallel,
            capability=capability, runtime=runtime,
        )  # fmt: skip
        targets = [replayed.target]
    targets = [own or "autoround" for own in targets]
    wanted = named_members(targets, budgets) if several else {"": (targets[0], budgets[0])}
    require_hub_ids(base_model, [member_id(repo_id, name) for name in wanted])
    bases = _bases(gguf_base, targets)
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as shared, ExitStack() as stack:
        # Whatever shapes and paths can reveal is raised now, not after the analysis.
        job = Job(shared, folder, stack, text, eval_text, tasks, task_limit, asked)
        if recipe is not None:
            keeps = isinstance(recipe, str | os.PathLike) and as_path(recipe).resolve() == (folder / RECIPE).resolve()
            reports = {"": job.replayed(replayed, bases[replayed.target], keeps)}
        else:
            gpus = 1 if tensor_parallel is None else tensor_parallel
            constraints = Constraints(
                bits=bits, group_sizes=group_sizes, pins=pins or {}, fuse=fuse, tensor_parallel=gpus, head=head,
                act_bits=act_bits, capability=capability_from(OLDEST if capability is None else capability),
                embedding=embedding, runtime=runtime_from(runtime),
            )  # fmt: skip
            machine = Machine.of(gpu_memory, context, gpus)
            orders = {
                name: Order(
                    _under(own, constraints, targets), Goal(size, max_kl, machine), bases[target_named(own).name]
                )
                for name, (own, size) in wanted.items()
            }
            study = StudySettings(trials, seed or 0, folder / STUDY_FILE, None, objective_from(objective), sampler)
            reports = job.searched(orders, rounding, study)
        family = Family(folder, reports, repo_id) if several else None
        if family:
            family.save()
        for name, report in reports.items():
            card = model_card(report, base_model=base_model, repo_id=member_id(repo_id, name))
            for note in card.notes if repo_id else ():  # They matter to those who publish.
                warn(note)
    return family or reports[""]


def _is_list(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _listed(value: object) -> list[Any]:
    return list(value) if _is_list(value) else [value]


def _bases(gguf_base: PathLike | None, targets: Sequence[str]) -> dict[str, Path | None]:
    """By target. In a family only some can take a template."""
    names = [target_named(target).name for target in targets]
    taking = [name for name in names if target_named(name).codec.needs_origin] or names
    return {name: base_path(gguf_base, name) if name in taking else None for name in names}


def _under(target: str, constraints: Constraints, targets: Sequence[str]) -> Constraints:
    """In a family, an option is for those targets that have a use for it. If none has, it is refused."""
    idle, *others = (Constraints.idle_under(target_named(own)) for own in (target, *targets))
    spared = {name: value for name, value in idle.items() if any(name not in own for own in others)}
    return replace(constraints, target=target, **spared)


def _require_no_search(options: Mapping[str, object], several: bool) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]:
        raise WorkbenchError(f"--recipe takes the place of a search. Leave out {', '.join(given)}, or the recipe.")
    if several:
        raise WorkbenchError("--recipe writes one checkpoint. Give one --target, or search a family with --budget.")
