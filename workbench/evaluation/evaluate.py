"""`evaluate`: the written checkpoint against its source, beside baselines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.checkpoint.architecture import require_runnable
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.report import CHECKPOINT, Quality, Report
from workbench.evaluation.tasks import Tasks
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference, TokenScores
from workbench.model.model import AnyModel, Model, opened
from workbench.model.sampling import own_text
from workbench.recipe.baselines import Baselines
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.rounding.calibration import calibrate, inherit_tokenizer, known_analysis, needs_analysis
from workbench.rounding.quantizer import Quantizer
from workbench.rounding.weights import QuantizedWeights
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES
from workbench.sensitivity.analysis import require_counts
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.targets.sizes import Size, Sizer
from workbench.text.documents import Domain, Text, read_domains
from workbench.text.windows import Windows, cut_windows
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, as_path
from workbench.writer.quantization import Checkpoint

DEFAULT_WINDOWS = 16
_FRESH_SEEDS = 1_000_003  # Own text from these seeds is not the text of any likely calibration.


class _Entrant(NamedTuple):
    name: str
    weights: CheckpointWeights | QuantizedWeights
    size: Size


@with_shared_options
def evaluate(
    model: AnyModel,
    checkpoint: PathLike,
    text: Text | None = None,
    *,
    tokenizer: Any = None,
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
    """Measure KL, top-1 agreement and perplexity of a checkpoint against its source, on held-out text.

    Args:
        checkpoint: The result of `quantize`, or the folder of a checkpoint of `model`.
        text: Text to measure on. Windows that calibration or search saw are passed over. By default, the part that
            the analysis set aside, or else new text by the model.
        samples: Windows to measure on. By default those set aside, or else 16.
        seq_len: Tokens per window. By default the analysis's, or else 256.
        baselines: Also measure uniform widths and a rule-of-thumb mix, under the checkpoint's own rounding.
        sensitivity: The checkpoint's analysis or its file, if it is not in the cache.

    Returns:
        A `Report`, with KL in nats per token.

    Raises:
        WorkbenchError: If the checkpoint is of other weights or cannot be decoded, or the text is too short.

    Example:
        >>> report = wb.evaluate(model, checkpoint, baselines=False)
        >>> list(report.to_frame()["name"])
        ['16-bit source', 'this checkpoint']
    """
    domains = None if text is None else read_domains(text)
    folder = as_path(checkpoint, "the result of `quantize`, or the folder of a checkpoint")
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as found:
        source, layout = found.source, found.layout
        require_runnable(layout, found.runtime.trust_remote_code)
        written, recipe = CheckpointWeights(folder, found), _recipe_of(checkpoint)
        if recipe.facts.is_of_other_weights(source):
            raise WorkbenchError(f"{folder} was made from other weights than those of {source.name}. Give its source.")
        suite = Tasks([tasks] if isinstance(tasks, str) else tasks, task_limit, seed) if tasks else None
        inherit_tokenizer(found, recipe)
        own_tokenizer = found.tokenizer

        analysis = known_analysis(found, recipe, sensitivity) or _beside(folder, recipe)
        if analysis is None and baselines and needs_analysis(recipe, written.assignment):
            analysis = _recalibrate(found, recipe)
        windows, origin = _held_out(found, domains, analysis, samples, seq_len, seed)
        if domains and analysis is None and recipe.facts.text_calibration:
            warn("The checkpoint's analysis is not at hand, so overlap with its calibration text was not checked.")

        sizer = Sizer(layout, written.target)
        entrants = [_Entrant(CHECKPOINT, written, sizer.size(written.assignment)._replace(bytes=written.files.nbytes))]
        if baselines:
            entrants += _baselines(found, recipe, written, analysis)
        results, original = _measure(found, entrants, windows, analysis, recipe.rounding)
        scores = suite.compare(found.runner, own_tokenizer, written) if suite else {}
    unchanged = _quality("16-bit source", sizer.size({}), original, windows, None)
    length, recipe = windows.tokens.shape[1], replace(recipe, analysis=None)
    return Report(source.name, folder, recipe, layout, origin, length, windows.domains, unchanged, results, scores)


def _recipe_of(checkpoint: PathLike) -> Recipe:
    """As the folder has it now. A result of `quantize` also brings the analysis that it was written with."""
    recipe = Recipe.load(as_path(checkpoint))
    if isinstance(checkpoint, Checkpoint) and checkpoint.recipe.facts.analysis == recipe.facts.analysis:
        return replace(recipe, analysis=checkpoint.recipe.analysis)
    return recipe


def _baselines(
    model: Model, recipe: Recipe, written: CheckpointWeights, analysis: Sensitivity | None
) -> list[_Entrant]:
    facts, target = recipe.facts, written.target
    menu = facts.bits or target.rules.default_bits, facts.group_sizes or DEFAULT_GROUP_SIZES
    made = Baselines(model.layout, target, *menu, recipe.fuse, recipe.tensor_parallel).at(written.files.nbytes)
    quantizer = Quantizer(model, target, rounding_named(recipe.rounding), analysis)
    weights = quantizer.weights_for([baseline.assignment for baseline in made])
    return [_Entrant(baseline.name, own, baseline.size) for baseline, own in zip(made, weights, strict=True)]


def _measure(
    model: Model, entrants: Sequence[_Entrant], windows: Windows, analysis: Sensitivity | None, rounding: str
) -> tuple[list[Quality], TokenScores]:
    """Each entrant's quality, and the scores of the source against itself."""
    model.runner.require_blockwise(windows)
    results = []
    with model.runtime.progress("Evaluating", len(entrants) + 1, "model") as bar:
        reference = Reference(model.runner, windows)
        bar.update()
        for name, weights, size in entrants:
            scores = reference.compare(weights)
            predicted = analysis.total_kl(weights.assignment, rounding) if analysis else None
            results.append(_quality(name, size, scores, windows, predicted))
            bar.update()
    reference.release()
    return results, scores._replace(
        kl=np.zeros_like(scores.kl), agrees=np.ones_like(scores.agrees), loss=scores.source_loss
    )


def _beside(folder: Path, recipe: Recipe) -> Sensitivity | None:
    """`run` leaves the analysis next to the checkpoint."""
    path = folder.resolve().parent / SENSITIVITY_FILE
    found = Sensitivity.load(path) if path.is_file() else None
    return found if found and found.text and found.key == recipe.facts.analysis else None


def _recalibrate(model: Model, recipe: Recipe) -> Sensitivity:
    if (recorded := recipe.facts.text_calibration) and recorded.domains:
        raise WorkbenchError(
            "Baselines that are rounded as the checkpoint is need its analysis, which is not at hand. "
            "Pass it with --sensitivity, or pass --no-baselines."
        )
    return calibrate(model, recipe, None, None, Calibration())


def _held_out(
    model: Model,
    domains: list[Domain] | None,
    analysis: Sensitivity | None,
    samples: int | None,
    seq_len: int | None,
    seed: int,
) -> tuple[Windows, str]:
    """The windows, and words for where they came from."""
    reserved = analysis.text.get("test") if analysis else None
    if analysis and reserved and domains is None and samples is None and seq_len is None:
        own = not (analysis.facts.calibration and analysis.facts.calibration.domains)
        return reserved, "the model's own text" if own else ", ".join(dict.fromkeys(reserved.domains))
    count = DEFAULT_WINDOWS if samples is None else samples
    length = seq_len or (reserved.tokens.shape[1] if reserved else 256)
    require_counts(model.layout, count, length, seed)
    if domains is None:
        return own_text(model, count, length, _FRESH_SEEDS + seed), "the model's own text"
    seen = [windows for split, windows in (analysis.text if analysis else {}).items() if split != "test"]
    windows = cut_windows(domains, model.tokenizer, count, length, seed, seen, processor=model.processor)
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
