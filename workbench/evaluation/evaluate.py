"""`evaluate`: the written checkpoint against its source, beside baselines."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.checkpoint.absmax import absmax_of
from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.repository import RECIPE_FILE
from workbench.errors import WorkbenchError
from workbench.evaluation.held_out import Request, has_seen, held_out
from workbench.evaluation.report import CHECKPOINT, Conditions, Quality, Report, SourceId
from workbench.evaluation.tasks import Tasks, has_chat_template, require_task_limit
from workbench.evaluation.unapplied import require_all_applied
from workbench.model.checkpoint_weights import CheckpointWeights, WrittenWeights
from workbench.model.divergence import Reference, TokenScores
from workbench.model.gguf_weights import GgufWeights
from workbench.model.model import AnyModel, Model, opened
from workbench.model.precision import float32_runner, within_range
from workbench.model.runner import Runner
from workbench.recipe.baselines import Baseline, Baselines
from workbench.recipe.provenance import Calibration, shared_names
from workbench.recipe.recipe import Recipe
from workbench.recipe.scales import scale_findings
from workbench.rounding.calibration import calibrate, inherit_tokenizer, known_analysis, needs_analysis
from workbench.rounding.quantizer import Quantizer
from workbench.rounding.weights import QuantizedWeights
from workbench.runtime.devices import device_name
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Assignment, Scheme
from workbench.sensitivity.table import Sensitivity
from workbench.targets.gguf.finding import FILE, find_gguf
from workbench.targets.sizes import Size, Sizer
from workbench.text.documents import Text, public_names, read_domains
from workbench.text.seen import SeenText
from workbench.text.windows import Windows
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, as_path, digest
from workbench.writer.applied import analysis_beside, seen_text_of
from workbench.writer.quantization import Checkpoint

_SAFE_WEIGHT = torch.finfo(torch.float16).max  # No grid's scale overflows below it.


class _Entrant(NamedTuple):
    name: str
    weights: WrittenWeights | QuantizedWeights
    size: Size
    key: str | None = None  # Of weights that another checkpoint may have among its baselines too.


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
        checkpoint: The result of `quantize`, the folder of a checkpoint of `model`, or anyone's GGUF file of it.
        text: Text to measure on. Windows that calibration or search saw, by the checkpoint's hashes, are passed
            over. By default, the part that the analysis set aside, or else new text by the model.
        samples: Windows to measure on. By default those set aside, or else 16.
        seq_len: Tokens per window. By default the calibration's, or else 256.
        baselines: Also measure uniform 4 and 8 bits, a rule-of-thumb mix and the uniform width nearest in size, under
            the checkpoint's own rounding.
        sensitivity: The checkpoint's analysis or its file, if it is not in the cache.

    Returns:
        A `Report`, with KL in nats per token, measured in float32. `.conditions` has the device and noise floor.

    Raises:
        WorkbenchError: If the checkpoint is of other weights, holds a tensor or setting that we do not apply, gives
            NaN or overflows in its dtype, or if the text is too short.

    Example:
        >>> report = wb.evaluate(model, checkpoint, baselines=False)
        >>> list(report.to_frame()["name"])
        ['16-bit source', 'this checkpoint']
    """
    text = list(text) if isinstance(text, Iterator) else text  # It may be read again, to calibrate.
    require_task_limit(tasks, task_limit)
    request = Request(None if text is None else read_domains(text), samples, seq_len, seed)
    folder = as_path(checkpoint, "the result of `quantize`, the folder of a checkpoint, or a GGUF file")
    if folder.name == FILE and folder.with_name(RECIPE_FILE).is_file():  # Ours, with its recipe and hashes beside it.
        folder = folder.parent
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as found:
        source, layout = found.source, found.layout
        require_runnable(layout, found.runtime.trust_remote_code)
        written, recipe = _opened_checkpoint(folder, checkpoint, found)
        checkpoint_hash = written.files.content_hash(found.runtime.cache)
        suite = Tasks([tasks] if isinstance(tasks, str) else tasks, task_limit, seed) if tasks else None
        inherit_tokenizer(found, recipe)
        own_tokenizer, recorded = found.tokenizer, recipe.facts.text_calibration

        made = _baselines(found, recipe, written) if baselines else []
        analysis = known_analysis(found, recipe, sensitivity) or analysis_beside(folder, recipe)
        stored = seen_text_of(folder, recipe, found.runtime.cache, analysis)
        # The part that was set aside of the model's own text can be written again.
        own_test = request.is_default and recorded and not recorded.domains and recipe.facts.analysis
        if analysis is None and (own_test or any(needs_analysis(recipe, b.assignment) for b in made)):
            analysis = _recalibrate(found, recipe, text, request, stored)
            stored = stored or seen_text_of(folder, recipe, found.runtime.cache, analysis)
        windows, origin, proof, public = held_out(found, request, recorded, stored, analysis)

        sizer, shaped = Sizer(written.layout, written.target), found.matching(written.layout)
        entrants = [_Entrant(CHECKPOINT, written, sizer.size(written.assignment)._replace(bytes=written.files.nbytes))]
        quantizer = Quantizer(shaped, written.target, rounding_named(recipe.rounding), analysis)
        if made:
            weights = quantizer.weights_for([baseline.assignment for baseline in made], written.cache)
            conditions_key = quantizer.key, written.cache, written.layout.untied, windows.tokens.tolist()
            keys = [digest(conditions_key, baseline.assignment) for baseline in made]
            entrants += [_Entrant(b.name, own, b.size, key) for b, own, key in zip(made, weights, keys, strict=True)]
        if analysis and quantizer.rounding.needs_hessians:  # The baselines too may have been rounded by now.
            ratios = quantizer.known_ratios([entrant.weights.assignment for entrant in entrants])
            analysis = analysis.matching(written.layout).with_kl_ratios(recipe.rounding, ratios)
        with float32_runner(shaped) as runner:
            results, original, noise = _measure(
                runner, entrants, windows, sizer, analysis, recipe.rounding, found.scores
            )
            conditions = Conditions(
                device=device_name(runner.device),
                precision=str(runner.dtype).removeprefix("torch."),
                noise_floor=noise,
                tokens=int(windows.mask.sum()),
                checkpoint_dtype=written.dtype,
                held_out=proof,
            )
        scores = suite.compare(shaped.runner, own_tokenizer, written) if suite else {}
        source_id = SourceId(fingerprint=source.fingerprint, content_hash=source.content_hash)
    plain = Sizer(layout, written.target) if written.layout.untied or written.cache else sizer
    unchanged = _quality("16-bit source", plain.size({}), {}, plain, original, windows, None)
    return Report(
        source.name, folder, replace(recipe, analysis=None), layout, origin, windows.tokens.shape[1], windows.domains,
        unchanged, results, scores, conditions, dict(windows.weights), source_id, checkpoint_hash,
        [*public, *([source.name] if source.lineage.revision else [])],
        bool(suite) and has_chat_template(own_tokenizer),
    )  # fmt: skip


def _opened_checkpoint(place: Path, checkpoint: PathLike, model: Model) -> tuple[WrittenWeights, Recipe]:
    """Refuses one whose KL would not be its own."""
    written = None if find_gguf(place) else CheckpointWeights(place, model)
    recipe = _recipe_of(place, checkpoint)
    if recipe.facts.is_of_other_weights(model.source):
        raise WorkbenchError(f"{place} was made from other weights than those of {model.source.name}. Give its source.")
    if written is None:
        return GgufWeights(place, model), recipe
    for fault in scale_findings(written.files):
        raise WorkbenchError(f"{fault.modules} in {place}: {fault.problem} {fault.remedy}")
    require_all_applied(written, written.layout)
    changes = {"untied": written.layout.untied, "fp8_cache": list(written.cache)}
    return written, replace(recipe, layer_map=recipe.layer_map.with_context(**changes))


def _recipe_of(place: Path, checkpoint: PathLike) -> Recipe:
    """As the folder has it now. A result of `quantize` also brings the analysis that it was written with."""
    recipe = Recipe.load(place)
    if isinstance(checkpoint, Checkpoint) and checkpoint.recipe.facts.analysis == recipe.facts.analysis:
        return replace(recipe, analysis=checkpoint.recipe.analysis)
    return recipe


def _baselines(model: Model, recipe: Recipe, written: WrittenWeights) -> list[Baseline]:
    facts, layout, size = recipe.facts, written.layout, written.files.nbytes
    target = written.target.for_runtime(recipe.runtime if recipe.target == written.target.name else None)
    absmax = absmax_of(model.matching(layout).reader)

    def overflowing(scheme: Scheme) -> Iterator[str]:
        for layer in filter(target.rules.searches, layout.layers):
            if (largest := absmax(layer)) > _SAFE_WEIGHT:
                ends = torch.full((1, 16, 1), largest)  # Groups enough for a super-block.
                scales = target.rules.grid(layer, scheme, layout, absmax).fit(-ends, ends)
                if not all(part is None or part.isfinite().all() for part in scales):
                    yield layer.name

    menu = facts.bits or target.rules.default_bits, facts.group_sizes or DEFAULT_GROUP_SIZES
    # Else the bytes that a quantized head saves would count as a gain from mixing widths.
    shared = {name: s for name, s in written.assignment.items() if not target.rules.searches(layout.by_name[name])}
    unfit = cache(lambda scheme: set(overflowing(scheme)))
    baselines = Baselines(layout, target, *menu, recipe.fuse, recipe.tensor_parallel, unfit=unfit, shared=shared)
    usual = baselines.at(size)
    equal = baselines.of_equal_size(size, {*menu[1], *(scheme.group_size for scheme in written.assignment.values())})
    return usual + [baseline for baseline in equal if baseline not in usual]


def _measure(
    runner: Runner,
    entrants: Sequence[_Entrant],
    windows: Windows,
    sizer: Sizer,
    analysis: Sensitivity | None,
    rounding: str,
    known: dict[str, TokenScores],
) -> tuple[list[Quality], TokenScores, float]:
    """Each entrant's quality, the scores of the source against itself, and the noise floor."""
    results, analysis = [], analysis and analysis.matching(sizer.layout)
    with runner.runtime.progress("Evaluating", len(entrants) + 1, "model") as bar:
        reference = Reference(runner, windows, noise=True)
        bar.update()
        for name, weights, size, key in entrants:
            with ExitStack() as stack:
                if isinstance(weights, WrittenWeights):
                    stack.enter_context(within_range(runner, weights.dtype, weights.files.repository.name))
                scores = known.get(key or "") or reference.compare(weights)
            if key:
                known[key] = scores
            predicted = None
            with suppress(WorkbenchError):  # The analysis may have no price for a layer that could be measured.
                if analysis:
                    cache = analysis.cache_total(sizer.layout, sizer.target.rules.cache_scales, rounding)
                    predicted = analysis.total_kl(weights.assignment, rounding) + cache
            results.append(_quality(name, size, weights.assignment, sizer, scores, windows, predicted))
            bar.update()
    reference.release()
    same = scores._replace(kl=np.zeros_like(scores.kl), agrees=np.ones_like(scores.agrees), loss=scores.source_loss)
    return results, same, reference.noise_floor


def _recalibrate(
    model: Model, recipe: Recipe, text: Text | None, request: Request, stored: SeenText | None
) -> Sensitivity:
    """From the model's own text, or from the text to evaluate on if that is also the calibration text."""
    if not ((recorded := recipe.facts.text_calibration) and recorded.domains):
        return calibrate(model, recipe, None, None, Calibration())
    names = shared_names((own.name for own in request.domains or ()), public_names(request.domains or ()))
    if recorded.domains in (list(names), list(names.values())):
        with suppress(WorkbenchError):  # Other text of the same name may be too short.
            analysis = calibrate(model, recipe, None, text, Calibration())
            if analysis.key == recipe.facts.analysis or (stored and has_seen(stored, analysis)):
                return analysis
    raise WorkbenchError(
        "Baselines that are rounded as the checkpoint is need its analysis, which is not at hand. "
        "Pass it with --sensitivity, or pass --no-baselines."
    )


def _quality(
    name: str,
    size: Size,
    assignment: Assignment,
    sizer: Sizer,
    scores: TokenScores,
    windows: Windows,
    predicted: float | None,
) -> Quality:
    domains = np.array(windows.domains)[:, None]
    counted = windows.mask
    return Quality(
        name=name,
        bytes=size.bytes,
        bpw=size.bpw,
        kl=scores.kl.mean(1).tolist(),
        top1=scores.agrees.mean(1).tolist(),
        loss=scores.loss.mean(1).tolist(),
        kl_p99=float(np.quantile(scores.kl[counted], 0.99)),
        kl_p99_by_domain={
            domain: float(np.quantile(scores.kl[counted & (domains == domain)], 0.99))
            for domain in dict.fromkeys(windows.domains)
        },
        predicted_kl=predicted,
        group_sizes=sorted({scheme.group_size for scheme in assignment.values()}),
        bytes_per_token=sizer.read_per_token(assignment),
    )
