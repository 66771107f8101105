"""`run`: the whole job in one call, for one checkpoint, a family or a replay."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.opening import ModelLike
from workbench.display.card.writing import model_card, require_hub_ids
from workbench.errors import Wording, WorkbenchError, collected_notes, explaining_full_disk, warn
from workbench.evaluation.evaluate import evaluate
from workbench.evaluation.family import FAMILY_FILE, Family, member_id, read_family_file
from workbench.evaluation.held_out import FEWEST_SEQUENCES, unseen_sequences
from workbench.evaluation.report import REPORT_FILE, Report
from workbench.evaluation.stock import StockFiles, programs_in
from workbench.evaluation.tasks import Tasks, require_task_limit
from workbench.model.forecast import forecast_job
from workbench.model.memory import FEWEST_SAMPLES, USUAL_LENGTH, require_counts
from workbench.model.model import Model, base_path, opened
from workbench.recipe.fitting import require_right
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.rounding.calibration import calibrate, inherit_tokenizer, needs_calibration, require_no_text
from workbench.runtime.cache import Cache
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import Bits
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Pin
from workbench.searching.members import (
    as_list,
    disk_needs,
    expected_bytes,
    forecast_words,
    is_list,
    member_options,
    search_on,
)
from workbench.searching.objectives import WORST_DOMAIN, ObjectiveLike
from workbench.searching.options import SearchOptions
from workbench.searching.procedure import DEFAULT_ROUNDING, run_searches
from workbench.sensitivity.analysis import analyze_as, as_resumed, lender_of
from workbench.sensitivity.lookup import SENSITIVITY_FILE
from workbench.sensitivity.table import Sensitivity
from workbench.targets import GGUF, target_named
from workbench.targets.loading import Capability
from workbench.text.documents import Text, read_domains, readable_twice
from workbench.text.seen import SeenText
from workbench.util.files import PathLike, as_path, digest, read_json_object, require_disk, require_writable, write_text
from workbench.util.options import with_shared_options
from workbench.writer.folder import require_free, reserved, set_aside
from workbench.writer.quantization import kept_bytes, quantize_once, require_gguf_for

RECIPE, CHECKPOINT = "recipe.json", "checkpoint"


class Output(NamedTuple):
    """One checkpoint of a run."""

    folder: Path  # For its recipe, its checkpoint and its report.
    options: SearchOptions


class Job:
    """Runs all stages before the cards. It writes one checkpoint under its folder, or a family's in subfolders."""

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
        programs: dict[str, str],
    ) -> None:
        """With llama.cpp's `programs`, its stock file is measured beside each GGUF."""
        self._model, self._folder, self._stack, self._asked = model, folder, stack, asked
        self._programs = programs
        self._stock: StockFiles | None = None
        self._text, self._eval_text = text, readable_twice(eval_text)
        require_task_limit(tasks, task_limit)
        self._tasks, self._task_limit, self._seed = tasks, task_limit, asked.seed or 0
        self._length = USUAL_LENGTH if asked.seq_len is None else asked.seq_len

    def searched(self, outputs: Sequence[Output]) -> list[Report]:
        model, folder, planned = self._model, self._folder, self._model.layout
        searches, study = [search_on(model, output.options) for output in outputs], outputs[0].options.study
        gptq = rounding_named(outputs[0].options.rounding or DEFAULT_ROUNDING).needs_hessians
        samples = self._asked.samples
        require_counts(model.layout, FEWEST_SAMPLES if samples is None else samples, self._length, self._seed)
        unwritten = sum(
            self._reserve(output.folder, expected_bytes(output.folder.name, search), output.options.goal.budget)
            for output, search in zip(outputs, searches, strict=True)
        )
        require_disk(folder, unwritten)
        lender = lender_of(self._text)
        if self._text is not None and not lender and study.objective is WORST_DOMAIN:
            self._text = readable_twice(self._text)
            study.objective.require_domains([domain.name for domain in read_domains(self._text)])
        self._require_inputs()

        asked = self._asked.updated(Calibration(seq_len=self._length, seed=self._seed))
        asked = self._asked if lender else as_resumed(asked, model, folder / SENSITIVITY_FILE)
        trials = study.trials or 1 if study.in_family else study.trials
        hardware = model.runtime.hardware()
        own_text, tuned = self._text is None, sum(search.is_tuned for search in searches)
        job = forecast_job(model.layout, hardware, asked.samples, self._length, own_text, gptq, trials, tuned)
        disk = disk_needs(model, job, searches, unwritten, bool(self._programs))
        model.runtime.cache.require_disk(disk.cache, folder, disk.outputs)
        model.runtime.say(forecast_words(job, disk, len(outputs)))
        first = searches[0].space
        sensitivity = analyze_as(
            model, self._text, asked, first.bits, first.constraints.group_sizes or DEFAULT_GROUP_SIZES
        )
        sensitivity.save(folder / SENSITIVITY_FILE)
        if model.layout is not planned:  # The weights have shown another tie or range than the config claims.
            searches = [search_on(model, output.options) for output in outputs]
        self._require_eval_text([SeenText.of(sensitivity.fitted_text)])
        results = run_searches(model, sensitivity, *searches)
        for note in dict.fromkeys(note for found in results for note in found.space.notes):
            warn(note)
        results[-1].sensitivity.save(folder / SENSITIVITY_FILE)  # It has the scores of every target.
        reports = []
        for (place, options), found in zip(outputs, results, strict=True):
            for remark in [f"Writing and evaluating {place.name}."] if study.in_family else found.outcome:
                model.runtime.say(remark)
            _save_recipe(found.recipe, place, model.runtime.cache)
            reports.append(self._written(place, found.recipe, found.sensitivity, options.base, found.wider_menu_ratio))
        return reports

    def replayed(self, recipe: Recipe, base: Path | None, keeps_file: bool) -> Report:
        """`keeps_file` if the recipe was read from where it would be saved."""
        model, analysis = self._model, None
        require_runnable(model.layout, model.runtime.trust_remote_code)
        with collected_notes():  # `quantize` gives them.
            fitted = recipe.fitted(model.layout_for(target_named(recipe.target), base))
        require_right(fitted.target, fitted.layout, fitted.assignment)
        require_disk(self._folder, self._reserve(self._folder, fitted.size.bytes, recipe.facts.budget))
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
        return self._written(self._folder, recipe, analysis, base, **counts)

    def _reserve(self, folder: Path, size: int, budget: str | float | None) -> int:
        """Return the disk that the checkpoint still needs."""
        checkpoint = folder / CHECKPOINT
        require_free(checkpoint, self._model.source.folders)
        self._stack.enter_context(reserved(checkpoint))
        _require_own_files(folder, {RECIPE: Recipe.load, REPORT_FILE: Report.load})
        if folder != self._folder:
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
        if self._eval_text is not None and not lender_of(self._eval_text):
            unseen_sequences(self._model, read_domains(self._eval_text), FEWEST_SEQUENCES, self._length, 0, hashes)

    def _written(
        self,
        folder: Path,
        recipe: Recipe,
        analysis: Sensitivity | None,
        base: Path | None,
        wider_menu_ratio: float | None = None,
        **counts: Any,
    ) -> Report:
        quantize_once(self._model, recipe, checkpoint := folder / CHECKPOINT, analysis, base)
        if self._programs and not self._stock and recipe.target == GGUF.name:  # Beside a checkpoint that is reserved.
            stock = StockFiles(self._model, self._programs, folder / ".stock", analysis, base)
            self._stock = self._stack.enter_context(closing(stock))
        beside = self._stock.beside(checkpoint) if self._stock else None
        report = evaluate(
            self._model, checkpoint, self._eval_text, tasks=self._tasks, task_limit=self._task_limit,
            sensitivity=analysis, baselines="rivals", beside=beside, **counts,
        )  # fmt: skip
        tokens = analysis.text["calibration"].tokens.size if analysis else len(report.domains) * report.seq_len
        stages = self._model.runtime.meter.stages(tokens, self._model.layout.blocks)
        report = replace(report, stages=stages, wider_menu_ratio=wider_menu_ratio)
        report.save(folder / REPORT_FILE)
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


STUDY_FILE = "study.db"
_OF_A_SEARCH = (
    *("budget", "max_kl", "gpu_memory", "bits", "context", "group_sizes", "trials", "sampler", "pruner", "pins"),
    *("head", "embedding", "act_bits", "objective"),
)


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
    pruner: Any = None,
    pins: Mapping[str, Pin] | None = None,
    fuse: bool = True,
    tensor_parallel: int | None = None,
    capability: Capability | None = None,
    runtime: str | None = None,
    head: bool | None = None,
    embedding: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    llama_cpp: PathLike | None = None,
    split_size: str | int | None = None,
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
        budget: Bytes (127300000, "128MB", "14.5GiB"), a share of the 16-bit size ("30%"), bits per weight ("5.3bpw")
            or the name of a size of llama.cpp's ("Q4_K_M"). For a family, a list of those, or "ladder" for the usual
            names from Q8_0 to IQ2_M. A budget such as "mlx:4.5bpw" is for that target alone.
        out: The folder for `sensitivity.npz`, `study.db`, `recipe.json`, `checkpoint/` and `report.json`. In a family
            each member has a folder for the last three, such as `gguf-5bpw/`.
        recipe: Replay this in place of a search: anything that `Recipe.load` takes. Options that are left at None
            are then its own.
        seq_len: Tokens per sequence. By default 256.
        target: "autoround" (the default), "compressed-tensors", "mlx", "modelopt" or "gguf" (the default for sizes by
            name); or a list of those, for a family with each at each budget.
        trials: Measured trials to run. By default up to 24, and in a family none.
        llama_cpp: A llama.cpp checkout. Its converter is run for a family that we do not know. If its programs are
            built, its stock file of each GGUF's size is measured beside ours.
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
    given = dict(locals())
    folder, members = as_path(out, "the path of a folder to write"), list[str]()
    for name in filter(None, as_list(target)):
        target_named(name).require_written()
    if recipe is not None:
        _require_no_search(given, is_list(target))
        replayed = Recipe.load(recipe).changed(
            target=as_list(target)[0], rounding=rounding, fuse=None if fuse else False, tensor_parallel=tensor_parallel,
            capability=capability, runtime=runtime,
        )  # fmt: skip
        replayed.configured_target.require_written()
        base, targets = base_path(gguf_base, replayed.target), [replayed.target]
    else:
        searches = member_options(given | {"storage": folder / STUDY_FILE, "in_run": True})
        members = [name for name, own in searches.items() if own.study.in_family]
        outputs = [Output(folder / name if members else folder, own) for name, own in searches.items()]
        targets = [own.constraints.target for own in searches.values()]
    require_gguf_for(targets, llama_cpp=llama_cpp, split_size=split_size)
    repo_ids = [member_id(repo_id, name) for name in members] or [repo_id]
    require_hub_ids(base_model, repo_ids)
    asked = Calibration.asked(samples, seq_len, seed, own_samples)
    settings = Runtime.of(device, max_memory, trust_remote_code, llama_cpp, split_size)
    with opened(model, tokenizer, settings) as shared, ExitStack() as stack:
        # Whatever shapes and paths can reveal is raised now, not after the analysis.
        programs = programs_in(settings.llama_cpp) if settings.llama_cpp else {}
        job = Job(shared, folder, stack, text, eval_text, tasks, task_limit, asked, programs)
        if recipe is not None:
            keeps = isinstance(recipe, str | os.PathLike) and as_path(recipe).resolve() == (folder / RECIPE).resolve()
            reports = [job.replayed(replayed, base, keeps)]
        else:
            reports = job.searched(outputs)
        family = Family(folder, dict(zip(members, reports, strict=True)), repo_id) if members else None
        if family:
            family.save()
        for report, own_id in zip(reports, repo_ids, strict=True):
            card = model_card(report, base_model=base_model, repo_id=own_id)
            for note in card.notes if repo_id else ():  # They matter to those who publish.
                warn(note)
    return family or reports[0]


def _require_no_search(given: Mapping[str, Any], several: bool) -> None:
    defaults = inspect.signature(run).parameters
    if names := [name for name in _OF_A_SEARCH if given[name] != defaults[name].default and given[name] != {}]:
        options = Wording(", ".join(f"{{{name}}}" for name in names))
        raise WorkbenchError(Wording("{recipe} takes the place of a search. Leave out ") + options + ", or the recipe.")
    if several:
        raise WorkbenchError("--recipe writes one checkpoint. Give one --target, or search a family with --budget.")
