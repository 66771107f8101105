"""`run`: the whole job in one call, for one checkpoint, a family or a replay."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.opening import ModelLike
from workbench.display.card.writing import model_card, require_hub_ids
from workbench.errors import WorkbenchError, collected_notes, explaining_full_disk, warn
from workbench.evaluation.evaluate import evaluate
from workbench.evaluation.family import FAMILY_FILE, Family, member_id, read_family_file
from workbench.evaluation.held_out import FEWEST_WINDOWS, unseen_windows
from workbench.evaluation.report import REPORT_FILE, Report
from workbench.evaluation.tasks import Tasks, require_task_limit
from workbench.model.forecast import forecast_job
from workbench.model.machine import Machine
from workbench.model.memory import FEWEST_SAMPLES, USUAL_LENGTH, require_counts
from workbench.model.model import Model, base_path, opened
from workbench.recipe.fitting import require_right
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.rounding.calibration import calibrate, inherit_tokenizer, needs_calibration, require_no_text
from workbench.runtime.cache import Cache
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Bits
from workbench.searching.allocator import largest_budget
from workbench.searching.objectives import WORST_DOMAIN, Goal, ObjectiveLike, StudySettings, objective_from
from workbench.searching.procedure import DEFAULT_ROUNDING, Member, named_members, search_space, search_together
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.analysis import analyze_as, as_resumed
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.targets import target_named
from workbench.targets.loading import OLDEST, Capability, capability_from, runtime_from
from workbench.text.documents import Text, read_domains, readable_twice
from workbench.text.seen import SeenText
from workbench.util.files import PathLike, as_path, digest, read_json_object, require_disk, require_writable, write_text
from workbench.util.options import with_shared_options
from workbench.writer.folder import require_free, reserved, set_aside
from workbench.writer.quantization import kept_bytes, quantize_once

# The stages of `run` before the cards, for one checkpoint or a family.

RECIPE, CHECKPOINT = "recipe.json", "checkpoint"


class CheckpointRequest(NamedTuple):
    constraints: Constraints
    goal: Goal
    base: Path | None

    def member(self, model: Model) -> Member:
        return Member(
            Space(model.layout_for(target_named(self.constraints.target), self.base), self.constraints), self.goal
        )


class Job:
    """A single checkpoint has the empty name, and so lies in the folder itself."""

    def __init__(
        self,
        model: Model,
        folder: Path,
        stack: ExitStack,
        text: Text | None,
        eval_text: Text | None,
        tasks: Sequence[str],
        task_limit: int | None,
        asked: Calibration,
    ) -> None:
        self._model, self._folder, self._stack, self._asked = model, folder, stack, asked
        self._text, self._eval_text = text, readable_twice(eval_text)
        require_task_limit(tasks, task_limit)
        self._tasks, self._task_limit, self._seed = tasks, task_limit, asked.seed or 0
        self._length = USUAL_LENGTH if asked.seq_len is None else asked.seq_len

    def searched(
        self, orders: Mapping[str, CheckpointRequest], rounding: str | None, study: StudySettings
    ) -> dict[str, Report]:
        model, folder, planned = self._model, self._folder, self._model.layout
        members = {name: order.member(model) for name, order in orders.items()}
        gptq = rounding_named(rounding or DEFAULT_ROUNDING).needs_hessians
        samples = self._asked.samples
        require_counts(model.layout, FEWEST_SAMPLES if samples is None else samples, self._length, self._seed)
        unwritten = sum(self._reserve(name, _largest(name, own), own.goal.budget) for name, own in members.items())
        require_disk(folder, unwritten)
        if self._text is not None and study.objective is WORST_DOMAIN:
            self._text = readable_twice(self._text)
            study.objective.require_domains([domain.name for domain in read_domains(self._text)])
        self._require_inputs()

        asked = self._asked.updated(Calibration(seq_len=self._length, seed=self._seed))
        asked = as_resumed(asked, model, folder / SENSITIVITY_FILE)
        trials = study.trials if "" in orders else study.trials or 1
        hardware, targets = model.runtime.hardware(), {own.space.target.name for own in members.values()}
        job = forecast_job(model.layout, hardware, asked.samples, self._length, self._text is None, gptq, trials)
        cached = job.disk.total + (len(targets) - 1) * job.disk.rounded_layers
        model.runtime.cache.require_disk(cached, folder, unwritten + job.disk.analysis)
        model.runtime.say(str(job) + f" That is for one of the {len(orders)} checkpoints." * (len(orders) > 1))
        first = next(iter(members.values())).space
        sensitivity = analyze_as(
            model, self._text, asked, first.bits, first.constraints.group_sizes or DEFAULT_GROUP_SIZES
        )
        sensitivity.save(folder / SENSITIVITY_FILE)
        if model.layout is not planned:  # The weights have shown another tie or range than the config claims.
            members = {name: order.member(model) for name, order in orders.items()}
        self._require_eval_text([SeenText.of(sensitivity.fitted_text)])
        if "" in members:
            results = {"": search_space(model, sensitivity, *members[""], rounding, study)}
        else:
            results = search_together(model, sensitivity, members, rounding, study)
        for note in dict.fromkeys(note for found in results.values() for note in found.allocator.space.notes):
            warn(note)
        list(results.values())[-1].sensitivity.save(folder / SENSITIVITY_FILE)  # It has the prices of every target.
        reports = {}
        for name, found in results.items():
            for remark in [f"Writing and evaluating {name}."] if name else found.outcome:
                model.runtime.say(remark)
            _save_recipe(found.recipe, folder / name, model.runtime.cache)
            reports[name] = self._written(name, found.recipe, found.sensitivity, orders[name].base)
        return reports

    def replayed(self, recipe: Recipe, base: Path | None, keeps_file: bool) -> Report:
        """`keeps_file` if the recipe was read from where it would be saved."""
        model, analysis = self._model, None
        require_runnable(model.layout, model.runtime.trust_remote_code)
        with collected_notes():  # `quantize` gives them.
            fitted = recipe.fitted(model.layout_for(target_named(recipe.target), base))
        require_right(fitted.target, fitted.layout, fitted.assignment)
        require_disk(self._folder, self._reserve("", fitted.size.bytes, recipe.facts.budget))
        inherit_tokenizer(model, recipe)
        self._require_inputs()
        if calibrated := needs_calibration(recipe, fitted):
            analysis = calibrate(model, recipe, None, self._text, self._asked)
            analysis.save(self._folder / SENSITIVITY_FILE)
        elif self._text is not None:
            require_no_text(recipe, self._text, deliberate=False)
        if not keeps_file:
            _save_recipe(recipe, self._folder, model.runtime.cache)
        # With nothing to calibrate, the counts can only be meant for the evaluation.
        counts = {} if calibrated else self._asked.model_dump(include={"samples", "seq_len"})
        return self._written("", recipe, analysis, base, **counts)

    def _reserve(self, name: str, size: int, budget: str | float | None) -> int:
        """Returns the disk that the checkpoint still needs."""
        checkpoint = self._folder / name / CHECKPOINT
        require_free(checkpoint, self._model.source.folders)
        self._stack.enter_context(reserved(checkpoint))
        _require_own_files(self._folder / name, {RECIPE: Recipe.load, REPORT_FILE: Report.load})
        if name:
            _require_own_files(self._folder, {FAMILY_FILE: read_family_file})
        return size - kept_bytes(checkpoint, budget)

    def _require_inputs(self) -> None:
        _require_own_files(self._folder, {SENSITIVITY_FILE: Sensitivity.load})
        with collected_notes():  # `quantize` gives them.
            self._model.side_files.for_checkpoint(self._model.source.config)
        self._require_eval_text([])
        if self._tasks:
            Tasks([self._tasks] if isinstance(self._tasks, str) else self._tasks, self._task_limit, self._seed)

    def _require_eval_text(self, hashes: Sequence[SeenText]) -> None:
        if self._eval_text is not None:
            unseen_windows(self._model, read_domains(self._eval_text), FEWEST_WINDOWS, self._length, self._seed, hashes)

    def _written(
        self, name: str, recipe: Recipe, analysis: Sensitivity | None, base: Path | None, **counts: Any
    ) -> Report:
        quantize_once(self._model, recipe, checkpoint := self._folder / name / CHECKPOINT, analysis, base)
        report = evaluate(
            self._model, checkpoint, self._eval_text, tasks=self._tasks, task_limit=self._task_limit,
            sensitivity=analysis, seed=self._seed, **counts,
        )  # fmt: skip
        report.save(self._folder / name / REPORT_FILE)
        return report


def _save_recipe(recipe: Recipe, folder: Path, cache: Cache) -> None:
    """Write recipe.json. One that differs, and that is not known to be as an earlier run left it, is kept beside it."""
    path = folder / RECIPE

    def mark() -> Path:
        return cache.root / "recipes" / digest(path.resolve(), cache.file_hash(path))

    if path.exists() and not mark().exists() and read_json_object(path) != recipe.to_json():
        warn(f"{path} may have been edited, so it is kept as {set_aside(path).name}.")
    recipe.save(path)
    with suppress(WorkbenchError):  # A preset needs no cache, which may be read-only.
        write_text(mark(), "")


def _largest(name: str, member: Member) -> int:
    """The bytes that its checkpoint can be expected to have."""
    space, goal = member
    try:
        if goal.machine:
            return largest_budget(space, goal.machine)
        return space.smallest.bytes if goal.budget is None else space.budget_bytes(goal.budget, quiet=True)
    except WorkbenchError as error:
        if not name:
            raise
        raise WorkbenchError(f"{name}: {error}") from None


def _require_own_files(folder: Path, loaders: Mapping[str, Callable[[Path], object]]) -> None:
    """An earlier run's results may be replaced; other files of the same names may not."""
    for name, load in loaders.items():
        require_writable(folder / name)
        try:
            if (folder / name).exists():
                load(folder / name)
        except WorkbenchError:
            raise WorkbenchError(
                f"{folder / name} is not from an earlier run. Move it, or choose another --out."
            ) from None


# `run`: the whole job in one call.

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
                name: CheckpointRequest(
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
    """Return the templates by target. In a family only some can take a template."""
    names = [target_named(target).name for target in targets]
    taking = [name for name in names if target_named(name).codec.needs_source_metadata] or names
    return {name: base_path(gguf_base, name) if name in taking else None for name in names}


def _under(target: str, constraints: Constraints, targets: Sequence[str]) -> Constraints:
    """Return the constraints under one target.

    In a family, an option is for those targets that have a use for it. If none has, it is refused.
    """
    idle, *others = (Constraints.idle_under(target_named(own)) for own in (target, *targets))
    spared = {name: value for name, value in idle.items() if any(name not in own for own in others)}
    return replace(constraints, target=target, **spared)


def _require_no_search(options: Mapping[str, object], several: bool) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]:
        raise WorkbenchError(f"--recipe takes the place of a search. Leave out {', '.join(given)}, or the recipe.")
    if several:
        raise WorkbenchError("--recipe writes one checkpoint. Give one --target, or search a family with --budget.")
