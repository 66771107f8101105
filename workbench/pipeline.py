"""`run`: the whole job in one call."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from workbench.checkpoint.opening import ModelLike
from workbench.display.card.writing import model_card
from workbench.errors import WorkbenchError, explaining_full_disk, warn
from workbench.evaluation.evaluate import evaluate
from workbench.evaluation.held_out import FEWEST_WINDOWS, unseen_windows
from workbench.evaluation.report import Report
from workbench.evaluation.tasks import Tasks
from workbench.model.allowances import FEWEST_SAMPLES, require_counts
from workbench.model.forecast import forecast_job
from workbench.model.machine import Machine
from workbench.model.model import base_path, opened
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Bits
from workbench.searching.objectives import WORST_DOMAIN, ObjectiveLike, objective_from
from workbench.searching.pricing import DEFAULT_ROUNDING
from workbench.searching.procedure import search_space
from workbench.searching.settings import Goal, StudySettings
from workbench.searching.sharing import largest_budget
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.analysis import analyze_as, as_resumed
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.targets import target_named
from workbench.targets.capability import OLDEST, Capability, capability_from
from workbench.text.documents import Text, read_domains, readable_twice
from workbench.text.seen import SeenText
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, as_path, require_disk, require_writable
from workbench.writer.folder import require_free, reserved
from workbench.writer.reuse import kept_bytes, quantize_once

STUDY_FILE = "study.db"


@with_shared_options
@explaining_full_disk()
def run(
    model: ModelLike,
    budget: str | float | None = None,
    *,
    out: PathLike,
    tokenizer: Any = None,
    max_kl: float | None = None,
    gpu_memory: str | int | None = None,
    context: int | None = None,
    text: Text | None = None,
    samples: int | None = None,
    seq_len: int = 256,
    target: str = "autoround",
    bits: Bits | None = None,
    group_sizes: Sequence[int] | None = None,
    rounding: str | None = None,
    trials: int | None = None,
    objective: ObjectiveLike = "mean",
    sampler: Any = None,
    pins: Mapping[str, int] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    capability: Capability = OLDEST,
    head: bool = False,
    embedding: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    eval_text: Text | None = None,
    tasks: Sequence[str] = (),
    task_limit: int | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Report:
    """Analyze, search, quantize, evaluate and write the model card. The same call again resumes it.

    Args:
        out: The folder for `sensitivity.npz`, `study.db`, `recipe.json`, `checkpoint/` and `report.json`.
        eval_text: Text to evaluate on. By default, the part of the calibration text that was set aside.

    Returns:
        The `Report`, with KL in nats per token.

    Raises:
        WorkbenchError: As the stages do. Mistakes in the budget, the menu and `out` are found before the analysis,
            and so is another run into `out`.

    Example:
        >>> report = wb.run(model, "6bpw", out="out/run", samples=4, seq_len=32, rounding="rtn", trials=0)
        >>> report.checkpoint.name
        'checkpoint'
    """
    folder = as_path(out, "the path of a folder to write")
    checkpoint = folder / "checkpoint"
    constraints = Constraints(
        target=target, bits=bits, group_sizes=group_sizes, pins=pins or {},
        fuse=fuse, tensor_parallel=tensor_parallel, head=head, act_bits=act_bits,
        capability=capability_from(capability), embedding=embedding,
    )  # fmt: skip
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as shared, ExitStack() as stack:
        # Whatever shapes and paths can reveal is raised now, not after the analysis.
        planned, base = shared.layout, base_path(gguf_base, target)
        space = Space(shared.layout_for(target_named(target), base), constraints)
        goal = Goal(budget, max_kl, Machine.of(gpu_memory, context, tensor_parallel))
        study = StudySettings(trials, seed, folder / STUDY_FILE, None, objective_from(objective), sampler)
        gptq = rounding_named(rounding or DEFAULT_ROUNDING).needs_hessians
        require_counts(shared.layout, FEWEST_SAMPLES if samples is None else samples, seq_len, seed)
        size = space.smallest.bytes if budget is None else space.budget_bytes(budget, quiet=True)
        size = largest_budget(space, goal.machine) if goal.machine else size
        require_free(checkpoint, shared.source.folders)
        stack.enter_context(reserved(checkpoint))
        require_disk(folder, unwritten := size - kept_bytes(checkpoint, budget))
        if text is not None and study.objective is WORST_DOMAIN:
            text = readable_twice(text)
            study.objective.require_domains([domain.name for domain in read_domains(text)])
        _require_own_files(folder)
        eval_text = readable_twice(eval_text)
        if eval_domains := None if eval_text is None else read_domains(eval_text):
            unseen_windows(shared, eval_domains, FEWEST_WINDOWS, seq_len, seed)
        if tasks:
            Tasks([tasks] if isinstance(tasks, str) else tasks, task_limit, seed)

        asked = as_resumed(Calibration(samples=samples, seq_len=seq_len, seed=seed), shared, folder / SENSITIVITY_FILE)
        job = forecast_job(shared.layout, shared.runtime.hardware(), asked.samples, seq_len, text is None, gptq, trials)
        shared.runtime.cache.require_disk(job.disk.total, folder, unwritten + job.disk.analysis)
        shared.runtime.say(str(job))
        sensitivity = analyze_as(shared, text, asked, space.bits, group_sizes or DEFAULT_GROUP_SIZES)
        sensitivity.save(folder / SENSITIVITY_FILE)
        if shared.layout is not planned:  # The weights have shown another tie or range than the config claims.
            space = Space(shared.layout_for(target_named(target), base), constraints)
        if eval_domains:
            unseen_windows(shared, eval_domains, FEWEST_WINDOWS, seq_len, seed, [SeenText.of(sensitivity.fitted_text)])
        found = search_space(shared, sensitivity, space, goal, rounding, study)
        for note in found.allocator.space.notes:
            warn(note)
        for remark in found.outcome:
            shared.runtime.say(remark)
        found.sensitivity.save(folder / SENSITIVITY_FILE)
        found.recipe.save(folder / "recipe.json")
        quantize_once(shared, found.recipe, checkpoint, found.sensitivity, base)
        report = evaluate(
            shared, checkpoint, eval_text, tasks=tasks, task_limit=task_limit, sensitivity=found.sensitivity, seed=seed
        )
        report.save(folder / "report.json")
        model_card(report)
    return report


def _require_own_files(folder: Path) -> None:
    """An earlier run's results may be replaced; other files of the same names may not."""
    for name, load in (
        ("recipe.json", Recipe.load),
        ("report.json", Report.load),
        (SENSITIVITY_FILE, Sensitivity.load),
    ):
        require_writable(folder / name)
        try:
            if (folder / name).exists():
                load(folder / name)
        except WorkbenchError:
            raise WorkbenchError(
                f"{folder / name} is not from an earlier run. Move it, or choose another --out."
            ) from None
