"""`run`: the whole job in one call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.checkpoint.source import Source
from workbench.display.card.writing import model_card
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.evaluate import evaluate
from workbench.evaluation.report import Report
from workbench.evaluation.tasks import Tasks
from workbench.recipe.recipe import Recipe
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, rounding_named
from workbench.searching.search import DEFAULT_ROUNDING, DEFAULT_TRIALS, require_goal, search
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.analysis import analyze
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.text.documents import Text, read_domains
from workbench.util.files import PathLike, as_path, require_disk, require_writable
from workbench.writer.folder import require_free
from workbench.writer.quantization import quantize

STUDY_FILE = "study.db"


def run(
    model: PathLike,
    budget: str | float | None = None,
    *,
    out: PathLike,
    max_kl: float | None = None,
    text: Text | None = None,
    samples: int = 32,
    seq_len: int = 256,
    target: str = "autoround",
    bits: Sequence[int] | None = None,
    group_sizes: Sequence[int] = DEFAULT_GROUP_SIZES,
    rounding: str | None = None,
    trials: int = DEFAULT_TRIALS,
    pins: Mapping[str, int] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    head: bool = False,
    act_bits: int = 16,
    eval_text: Text | None = None,
    tasks: Sequence[str] = (),
    task_limit: int | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Report:
    """Analyze, search, quantize, evaluate and write the model card. Options are those of the functions.

    Leaves `sensitivity.npz`, `study.db`, `recipe.json`, `checkpoint/` and `report.json` in `out`.
    """
    folder, source = as_path(out), Source(model)
    constraints = Constraints(target, bits, group_sizes, pins or {}, fuse, tensor_parallel, head, act_bits)
    # Whatever shapes and paths can reveal is raised now, not after the analysis.
    require_goal(budget, max_kl, trials)
    rounding_named(rounding or DEFAULT_ROUNDING)
    space = Space(source.layout, constraints)
    space.target.require_weights()
    require_disk(folder, space.smallest.bytes if budget is None else space.budget_bytes(budget, quiet=True))
    require_free(folder / "checkpoint", source.folder)
    _require_own_files(folder)
    if eval_text is not None:
        read_domains(eval_text)
    if tasks:
        Tasks(tasks, task_limit, seed)

    shared: dict[str, Any] = {"device": device, "trust_remote_code": trust_remote_code, "max_memory": max_memory}
    sensitivity = analyze(model, text, samples, seq_len, bits=space.bits, group_sizes=group_sizes, seed=seed, **shared)
    sensitivity.save(folder / SENSITIVITY_FILE)
    goal: dict[str, Any] = {"max_kl": max_kl, "rounding": rounding, "trials": trials, "seed": seed}
    found = search(sensitivity, budget, **vars(constraints), **goal, storage=folder / STUDY_FILE, **shared)
    for note in space.notes:
        warn(note)
    found.sensitivity.save(folder / SENSITIVITY_FILE)
    found.recipe.save(folder / "recipe.json")
    shared["sensitivity"] = found.sensitivity
    checkpoint = quantize(model, found.recipe, folder / "checkpoint", **shared)
    report = evaluate(model, checkpoint, eval_text, tasks=tasks, task_limit=task_limit, seed=seed, **shared)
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
