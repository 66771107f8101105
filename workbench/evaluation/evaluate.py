"""`evaluate`: the written checkpoint against its source, beside baselines."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.layout import without_tensors
from workbench.checkpoint.reader import absmax_of
from workbench.errors import WorkbenchError
from workbench.evaluation.behaviour import Questions
from workbench.evaluation.held_out import Request, has_seen, held_out
from workbench.evaluation.locating import as_place, as_recipe
from workbench.evaluation.measurement import Behaviour
from workbench.evaluation.opening import OpenedCheckpoint, open_checkpoint, optional_part
from workbench.evaluation.report import CHECKPOINT, RECIPE, Conditions, Quality, Report, SourceId
from workbench.evaluation.simulation import SimulatedCheckpoint, round_all
from workbench.evaluation.tasks import Tasks, has_chat_template, require_task_limit
from workbench.model.checkpoint_weights import PackedWeights
from workbench.model.divergence import Reference, TokenScores
from workbench.model.model import AnyModel, Model, opened
from workbench.model.precision import float32_runner
from workbench.model.runner import Runner
from workbench.model.sampling import continuations
from workbench.recipe.baselines import Baseline, Baselines
from workbench.recipe.provenance import Calibration, Provenance, shared_names
from workbench.recipe.recipe import Recipe
from workbench.rounding.calibration import calibrate, inherit_tokenizer, known_analysis, needs_analysis
from workbench.rounding.quantizer import Quantizer
from workbench.runtime.devices import device_name
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Assignment, Scheme
from workbench.sensitivity.table import Sensitivity
from workbench.targets import TARGETS, target_named
from workbench.targets.layer_map import LayerMap
from workbench.targets.target import Size, Sizer
from workbench.targets.weights import Weights, WrittenWeights
from workbench.text.documents import Text, public_names
from workbench.text.seen import SeenText
from workbench.text.sequences import Sequences
from workbench.util.files import PathLike, digest
from workbench.util.options import with_shared_options
from workbench.writer.quantization import Checkpoint

_SAFE_WEIGHT = torch.finfo(torch.float16).max  # No grid's scale overflows below it.


class _Candidate(NamedTuple):
    name: str
    assignment: Assignment
    size: Size
    weights: OpenedCheckpoint | SimulatedCheckpoint | Weights  # Baselines are bare weights, and answer no questions.
    key: str | None = None  # Of weights that another checkpoint may have among its baselines too.
    ours: bool = True  # False: another tool rounded it, so we predict nothing.


@with_shared_options
def evaluate(
    model: AnyModel,
    checkpoint: PathLike | Recipe,
    text: Text | Sensitivity | None = None,
    *,
    tokenizer: Any = None,
    samples: int | None = None,
    seq_len: int | None = None,
    baselines: bool | Literal["rivals"] = True,
    beside: Mapping[str, PathLike] | None = None,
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
        checkpoint: The result of `quantize`, or anyone's checkpoint of `model` in any form that `compare` takes.
            A recipe, its file, a preset or a search result is rounded and measured in memory, at its true bytes.
        text: Text to measure on. Sequences that calibration or search saw, by the checkpoint's hashes, are passed
            over. An analysis gives its test part. By default, the part that the analysis set aside, or else the
            model's own test text.
        samples: Sequences to measure on. By default those set aside, or else 16.
        seq_len: Tokens per sequence. By default the calibration's, or else 256.
        baselines: Also measure uniform 4 and 8 bits, a rule-of-thumb mix and the uniform width nearest in size, under
            the checkpoint's own rounding. "rivals" measures only those that the verdict needs, as `run` does.
        beside: Other checkpoints of the model, by name, to measure among the baselines.
        sensitivity: The checkpoint's analysis or its file, if it is not in the cache.

    Returns:
        A `Report`, with KL in nats per token, measured in float32. `.conditions` has the device and noise floor.

    Raises:
        WorkbenchError: If the checkpoint is of other weights, can be run neither by us nor by transformers, gives
            NaN or overflows in its dtype, or if the text is too short.

    Example:
        >>> report = wb.evaluate(model, checkpoint, baselines=False)
        >>> list(report.to_frame()["name"])
        ['16-bit source', 'this checkpoint']
    """
    text = list(text) if isinstance(text, Iterator) else text  # It may be read again, to calibrate.
    require_task_limit(tasks, task_limit)
    request = Request.of(text, samples, seq_len, seed)
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as found:
        source = found.source
        require_runnable(found.layout, found.runtime.trust_remote_code)
        suite = Tasks([tasks] if isinstance(tasks, str) else tasks, task_limit, seed) if tasks else None
        given: OpenedCheckpoint | SimulatedCheckpoint
        written: WrittenWeights
        if unwritten := as_recipe(checkpoint):
            given = SimulatedCheckpoint(unwritten, found, sensitivity)
            written, recipe, in_memory = given.weights, given.recipe, [given]
        else:
            given = open_checkpoint(as_place(checkpoint), found)
            if tasks and given.weights is None:
                raise WorkbenchError(
                    f"{given.why_undecoded}. So give this checkpoint to lm-eval, and leave out --tasks."
                )
            written = given.weights or _Undecoded(given, found)
            recipe, in_memory = _recipe_of(given, written, checkpoint), []
        folder, layout, checkpoint_hash = given.place, found.layout, given.content_hash(found.runtime.cache)
        inherit_tokenizer(found, recipe)
        own_tokenizer, recorded = found.tokenizer, recipe.facts.text_calibration

        made = _baselines(found, recipe, written, given.nbytes, baselines == "rivals") if baselines else []
        analysis = known_analysis(found, recipe, sensitivity, near=folder)
        stored = given.seen_text(found.runtime.cache, analysis)
        # The part that was set aside of the model's own text can be written again.
        own_test = (
            request.is_default and recorded and not (recorded.domains or recorded.borrowed) and recipe.facts.analysis
        )
        if analysis is None and (own_test or any(needs_analysis(recipe, b.assignment) for b in made)):
            analysis = _recalibrate(found, recipe, text, request, stored)
            stored = stored or given.seen_text(found.runtime.cache, analysis)
        sequences, origin, proof, public = held_out(found, request, recorded, stored, analysis)

        sizer, shaped = Sizer(written.held_layout, written.target), found.matching(written.layout)
        size = sizer.size(written.assignment)._replace(bytes=given.nbytes)
        candidates = [_Candidate(RECIPE if in_memory else CHECKPOINT, written.assignment, size, given)]
        quantizer = Quantizer(shaped, written.target, rounding_named(recipe.rounding), analysis)
        if made:
            assignments = [*(baseline.assignment for baseline in made), *(own.weights.assignment for own in in_memory)]
            weights = quantizer.weights_for(assignments, written.cache)  # In one pass.
            conditions_key = quantizer.key, written.cache, written.layout.untied, sequences.tokens.tolist()
            for (name, assignment, size, *_), own in zip(made, weights, strict=False):
                candidates.append(_Candidate(name, assignment, size, own, digest(conditions_key, assignment)))
        round_all(in_memory)
        analysis = analysis.matching(written.layout) if analysis and analysis.metric.is_probe else None
        if analysis and quantizer.rounding.needs_hessians:  # The baselines too may have been rounded by now.
            ratios = quantizer.known_ratios([candidate.assignment for candidate in candidates])
            analysis = analysis.with_kl_ratios(recipe.rounding, ratios)
        for name, place in (beside or {}).items():
            other = open_checkpoint(as_place(place), found)
            schemes = (other.weights or _Undecoded(other, found)).assignment
            size = sizer.size(schemes)._replace(bytes=other.nbytes)
            candidates.append(_Candidate(name, schemes, size, other, ours=False))
        with float32_runner(shaped) as runner:
            questions = Questions(found, *sequences.tokens.shape)
            results, original, behaviour, noise = _measure(
                runner, candidates, sequences, questions, sizer, analysis, recipe.rounding, found.scores
            )
            conditions = Conditions(
                device=device_name(runner.device),
                precision=str(runner.dtype).removeprefix("torch."),
                noise_floor=noise,
                tokens=int(sequences.mask.sum()),
                checkpoint_dtype=written.dtype,
                held_out=proof,
                decoded=given.weights is not None,
            )
        scores = suite.compare(shaped.runner, own_tokenizer, written) if suite else {}
        source_id = SourceId(fingerprint=source.fingerprint, content_hash=source.content_hash)
    layout = without_tensors(layout, written.absent)
    plain = Sizer(layout, written.target) if written.layout.untied or written.cache else sizer
    unchanged = _quality("16-bit source", plain.size({}), {}, plain, original, sequences, None, behaviour)
    return Report(
        source.name, folder, replace(recipe, analysis=None), layout, origin, sequences.tokens.shape[1],
        sequences.domains, unchanged, results, scores, conditions, dict(sequences.weights), source_id, checkpoint_hash,
        [*public, *([source.name] if source.lineage.revision else [])],
        bool(suite) and has_chat_template(own_tokenizer),
    )  # fmt: skip


class _Undecoded(WrittenWeights):
    """Stands for a checkpoint that transformers runs. Each layer's width is read off the size of its largest tensor."""

    dtype = "float32"

    def __init__(self, checkpoint: OpenedCheckpoint, model: Model) -> None:
        super().__init__(model.reader)
        self.files, self.layout, self.target = checkpoint.files, model.layout, target_named("autoround")
        largest = Counter[str]()
        for name, tensor in self.files.tensors.items():
            module = self.layout.full_name(name).rpartition(".")[0]
            largest[module] = max(largest[module], tensor.nbytes)
        widths = {layer.name: round(8 * largest[layer.name] / layer.weights) for layer in self.layout.layers}
        self.assignment = {name: Scheme(bits, -1) for name, bits in widths.items() if 1 < bits <= 8}
        held = checkpoint.optional_bytes(self.layout)
        names = (*self.layout.by_name, *(tensor.name for tensor in self.layout.others))
        self.absent = {name for name in names if (part := optional_part(name, self.layout)) and not held[part]}


def _recipe_of(given: OpenedCheckpoint, written: WrittenWeights, checkpoint: object) -> Recipe:
    """Return it as the files have it now. A result of `quantize` also brings the analysis that it was written with."""
    if isinstance(written, PackedWeights | _Undecoded):
        origin = Provenance(imported_from=given.format if given.format not in TARGETS else f"other {given.format}")
        layer_map = LayerMap.explicit(written.layout, written.assignment)
        return given.recipe or Recipe(layer_map, written.target.name, provenance=origin.to_json())
    recipe = given.recipe or Recipe.load(given.place)
    if isinstance(checkpoint, Checkpoint) and checkpoint.recipe.facts.analysis == recipe.facts.analysis:
        recipe = replace(recipe, analysis=checkpoint.recipe.analysis)
    changes = {"untied": written.layout.untied, "fp8_cache": list(written.cache)}
    return replace(recipe, layer_map=recipe.layer_map.with_context(**changes))


def _baselines(model: Model, recipe: Recipe, written: WrittenWeights, size: int, only_rivals: bool) -> list[Baseline]:
    facts, layout = recipe.facts, written.held_layout
    target = written.target.for_runtime(recipe.runtime if recipe.target == written.target.name else None)
    absmax = absmax_of(model.matching(layout).reader)

    def overflowing(scheme: Scheme) -> Iterator[str]:
        for layer in filter(target.rules.searches, layout.layers):
            if not scheme.is_function and (largest := absmax(layer)) > _SAFE_WEIGHT:
                ends = torch.full((1, 16, 1), largest)  # Groups enough for a super-block.
                scales = target.rules.grid(layer, scheme, layout, absmax).fit(-ends, ends)
                if not all(part is None or part.isfinite().all() for part in scales):
                    yield layer.name

    menu = facts.bits or target.rules.default_bits, facts.group_sizes or DEFAULT_GROUP_SIZES
    # Else the bytes that a quantized head saves would count as a gain from mixing widths.
    shared = {name: s for name, s in written.assignment.items() if not target.rules.searches(layout.by_name[name])}
    unfit = cache(lambda scheme: set(overflowing(scheme)))
    baselines = Baselines(layout, target, *menu, recipe.fuse, recipe.tensor_parallel, unfit=unfit, shared=shared)
    groups = {*menu[1], *(scheme.group_size for scheme in written.assignment.values())}
    rivals = baselines.rivals(size, groups, target.rules.needs(written.assignment.values()))
    if only_rivals:
        return rivals
    found = [*baselines.at(size), *baselines.of_equal_size(size, groups), *rivals[2:]]
    return list({baseline.name: baseline for baseline in found}.values())


def _measure(
    runner: Runner,
    candidates: Sequence[_Candidate],
    sequences: Sequences,
    questions: Questions,
    sizer: Sizer,
    analysis: Sensitivity | None,
    rounding: str,
    known: dict[str, TokenScores],
) -> tuple[list[Quality], TokenScores, Behaviour | None, float]:
    """Return each candidate's quality, the scores and behaviour of the source itself, and the noise floor."""
    results = []
    with runner.runtime.progress("Evaluating", len(candidates) + 1, "model") as bar:
        reference = Reference(runner, sequences, noise=True)
        rows = [] if runner.streamed else questions.rows  # A streamed model would be read again for each token.
        expected = continuations(runner.whole(), rows, runner.device)
        bar.update()
        for name, assignment, size, weights, key, ours in candidates:
            if isinstance(weights, Weights):
                scores, answers = known.get(key or "") or reference.compare(weights), list[list[int]]()
            else:
                scores, answers = weights.measured(reference, rows)
            if key:
                known[key] = scores
            predicted = None
            with suppress(WorkbenchError):  # The analysis may have no score for a layer that could be measured.
                if analysis and ours:
                    cache = analysis.cache_total(sizer.layout, sizer.target.rules.cache_scales, rounding)
                    predicted = analysis.total_kl(assignment, rounding) + cache
            behaviour = questions.behaviour(answers, expected)
            results.append(_quality(name, size, assignment, sizer, scores, sequences, predicted, behaviour))
            bar.update()
    reference.release()
    same = scores._replace(
        kl=np.zeros_like(scores.kl), agrees=np.ones_like(scores.agrees), loss=scores.source_loss, error_by_block=()
    )
    return results, same, questions.behaviour(expected, expected), reference.noise_floor


def _recalibrate(
    model: Model, recipe: Recipe, text: Text | Sensitivity | None, request: Request, stored: SeenText | None
) -> Sensitivity:
    """Make the analysis again from the model's own text, or from the text to evaluate on if that is also the
    calibration text.
    """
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
    sequences: Sequences,
    predicted: float | None,
    behaviour: Behaviour | None,
) -> Quality:
    domains = np.array(sequences.domains)[:, None]
    counted = sequences.mask
    return Quality(
        name=name,
        bytes=size.bytes,
        bpw=size.bpw,
        **Quality.figures(scores, sequences),
        kl_p99_by_domain={
            domain: float(np.quantile(scores.kl[counted & (domains == domain)], 0.99))
            for domain in dict.fromkeys(sequences.domains)
        },
        predicted_kl=predicted,
        behaviour=behaviour,
        group_sizes=sorted({scheme.group_size for scheme in assignment.values()}),
        bytes_per_token=sizer.read_per_token(assignment),
        needs=sizer.target.rules.needs(assignment.values()),
    )
