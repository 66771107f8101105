"""`evaluate`: the written checkpoint against its source, beside baselines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.report import CHECKPOINT, Quality, Report
from workbench.evaluation.tasks import Tasks
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference, TokenScores
from workbench.model.memory import memory_limit
from workbench.model.sampling import own_text
from workbench.model.skeleton import load_tokenizer, require_runnable
from workbench.recipe.baselines import Baselines
from workbench.recipe.recipe import Recipe
from workbench.rounding.calibration import calibrate, known_analysis, needs_analysis, recorded_calibration
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Assignment
from workbench.sensitivity.analysis import require_counts
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.targets.sizes import Size, Sizer
from workbench.text.documents import Domain, Text, read_domains
from workbench.text.windows import Windows, cut_windows
from workbench.util.console import progress
from workbench.util.files import PathLike, as_path

DEFAULT_WINDOWS = 16
_FRESH_SEEDS = 1_000_003  # Own text from these seeds is not the text of any likely calibration.


def evaluate(
    model: PathLike,
    checkpoint: PathLike,
    text: Text | None = None,
    *,
    samples: int | None = None,
    seq_len: int | None = None,
    baselines: bool = True,
    tasks: Sequence[str] = (),
    task_limit: int | None = None,
    sensitivity: Sensitivity | PathLike | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Report:
    """Measure KL, top-1 agreement and perplexity of the weights in `checkpoint`, on held-out text.

    Without `text`, that is the part which the analysis set aside, or else new text by the model. Windows of
    `text` that calibration or search saw are passed over. Baselines use the checkpoint's own rounding.
    `tasks` are lm-eval task names or YAML files, each cut to `task_limit` examples.
    """
    domains = None if text is None else read_domains(text)
    source, folder, memory = Source(model), as_path(checkpoint), memory_limit(max_memory)
    layout = source.layout
    require_runnable(layout, trust_remote_code)
    written, recipe = CheckpointWeights(folder, layout), Recipe.load(folder)
    if recipe.provenance.get("fingerprint", source.fingerprint) != source.fingerprint:
        raise WorkbenchError(f"{folder} was made from other weights than those of {source.name}. Give its source.")
    suite = Tasks([tasks] if isinstance(tasks, str) else tasks, task_limit, seed) if tasks else None
    tokenizer = load_tokenizer(source, trust_remote_code)

    analysis = known_analysis(source, recipe, sensitivity) or _beside(folder, recipe)
    if analysis is None and baselines and needs_analysis(recipe.rounding, written.assignment):
        counts = dict.fromkeys(("samples", "seq_len", "seed"))
        options = {"device": device, "trust_remote_code": trust_remote_code, "max_memory": max_memory}
        analysis = _recalibrate(source, recipe, counts, **options)
    quantizer = Quantizer(source, written.target, recipe.rounding, analysis, device, trust_remote_code, memory)
    windows, origin = _held_out(quantizer, tokenizer, domains, analysis, samples, seq_len, seed)
    if domains and analysis is None and recorded_calibration(recipe):
        warn("The checkpoint's analysis is not at hand, so overlap with its calibration text was not checked.")

    sizer = Sizer(layout, written.target)
    entrants: list[tuple[str, Assignment, Size]] = [
        (CHECKPOINT, written.assignment, sizer.size(written.assignment)._replace(bytes=written.bytes))
    ]
    if baselines:
        facts = recipe.provenance
        menu = facts.get("bits", written.target.default_bits), facts.get("group_sizes", DEFAULT_GROUP_SIZES)
        made = Baselines(layout, written.target, *menu, recipe.fuse, recipe.tensor_parallel).at(written.bytes)
        quantizer.prepare_for(*(baseline.assignment for baseline in made))
        entrants += [baseline[:3] for baseline in made]

    quantizer.runner.require_blockwise(windows.tokens)
    results = []
    with progress("Evaluating", len(entrants) + 1, "model") as bar:
        reference = Reference(quantizer.runner, windows.tokens)
        bar.update()
        for name, assignment, size in entrants:
            scores = reference.compare(written if name == CHECKPOINT else quantizer.weights(assignment))
            predicted = analysis.total_kl(assignment, recipe.rounding) if analysis else None
            results.append(_quality(name, size, scores, windows, predicted))
            bar.update()
    same = scores._replace(kl=np.zeros_like(scores.kl), agrees=np.ones_like(scores.agrees), loss=scores.source_loss)
    original = _quality("16-bit source", sizer.size({}), same, windows, None)
    report = Report(
        source.name, folder, recipe, layout, origin, windows.tokens.shape[1], windows.domains, original, results
    )
    return replace(report, tasks=suite.compare(quantizer.runner, tokenizer, written)) if suite else report


def _beside(folder: Path, recipe: Recipe) -> Sensitivity | None:
    """`run` leaves the analysis next to the checkpoint."""
    path = folder.resolve().parent / SENSITIVITY_FILE
    found = Sensitivity.load(path) if path.is_file() else None
    return found if found and found.text and found.provenance["analysis"] == recipe.provenance.get("analysis") else None


def _recalibrate(source: Source, recipe: Recipe, counts: dict[str, None], **options: Any) -> Sensitivity:
    if recorded_calibration(recipe).get("text", "own") != "own":
        raise WorkbenchError(
            "Baselines that are rounded as the checkpoint is need its analysis, which is not at hand. "
            "Pass it with --sensitivity, or pass --no-baselines."
        )
    return calibrate(source, recipe, None, None, counts, **options)


def _held_out(
    quantizer: Quantizer,
    tokenizer: Any,
    domains: list[Domain] | None,
    analysis: Sensitivity | None,
    samples: int | None,
    seq_len: int | None,
    seed: int,
) -> tuple[Windows, str]:
    """The windows, and words for where they came from."""
    reserved = analysis.text.get("test") if analysis else None
    if analysis and reserved and domains is None and samples is None and seq_len is None:
        own = analysis.provenance["calibration"]["text"] == "own"
        return reserved, "the model's own text" if own else ", ".join(dict.fromkeys(reserved.domains))
    count = DEFAULT_WINDOWS if samples is None else samples
    length = seq_len or (reserved.tokens.shape[1] if reserved else 256)
    require_counts(quantizer.source.layout, count, length, seed)
    if domains is None:
        return own_text(quantizer.runner, tokenizer, count, length, _FRESH_SEEDS + seed), "the model's own text"
    seen = [windows for split, windows in (analysis.text if analysis else {}).items() if split != "test"]
    windows = cut_windows(domains, tokenizer, count, length, seed, seen)
    if len(windows) < 2:
        raise WorkbenchError(
            f"The text fills {len(windows)} windows of {length} tokens that calibration and search did not see, "
            "and at least 2 are needed. Add text, or lower --seq-len."
        )
    return windows, ", ".join(dict.fromkeys(windows.domains))


def _quality(name: str, size: Size, scores: TokenScores, windows: Windows, predicted: float | None) -> Quality:
    domains = np.array(windows.domains)
    return Quality(
        name=name,
        bytes=size.bytes,
        bpw=size.bpw,
        kl=scores.kl.mean(1).tolist(),
        top1=scores.agrees.mean(1).tolist(),
        loss=scores.loss.mean(1).tolist(),
        kl_p99=float(np.quantile(scores.kl, 0.99)),
        kl_p99_by_domain={domain: float(np.quantile(scores.kl[domains == domain], 0.99)) for domain in windows.domains},
        predicted_kl=predicted,
    )
