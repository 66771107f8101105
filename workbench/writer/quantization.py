"""`quantize`: from a model and a recipe to a checkpoint."""

import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from workbench.checkpoint.layout import Layout, tied_copies
from workbench.checkpoint.repository import CONFIG, RECIPE_FILE
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.errors import Wording, WorkbenchError, collected_notes, explaining_full_disk, warn
from workbench.model.model import AnyModel, Model, base_path, opened
from workbench.recipe.fitting import Fitted, require_loadable
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe, serve_line
from workbench.rounding.calibration import calibrate, inherit_tokenizer, needs_calibration, require_no_text
from workbench.rounding.quantizer import Quantizer
from workbench.rounding.tuned import final_weights
from workbench.runtime.devices import peak_memory
from workbench.runtime.distributed import Ranks
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.sensitivity.table import Sensitivity
from workbench.targets import GGUF, TARGETS, target_named
from workbench.targets.gguf.sizes import size_class
from workbench.targets.loading import Capability
from workbench.targets.target import Size, Sizer, Target
from workbench.text.documents import Text
from workbench.util.console import HtmlRepr, size_text
from workbench.util.files import PathLike, as_path, digest, file_stamp, require_disk, write_json
from workbench.util.names import brief
from workbench.util.options import with_shared_options
from workbench.writer.applied import as_applied, record_seen_text
from workbench.writer.cards import first_card
from workbench.writer.conversion import read_back, write_weights
from workbench.writer.folder import Manifest, lending, partial_bytes, partial_folder, require_free, reserved, staged
from workbench.writer.plan import WORK, PartialCheckpoint, WritePlan, make_plan


@dataclass(frozen=True, repr=False)
class Checkpoint(HtmlRepr):
    """A written checkpoint. It can be used wherever a path can."""

    path: Path
    recipe: Recipe  # As applied, with every layer named.
    size: Size
    seconds: float
    peak_bytes: int  # Of the whole process, so far.
    resumed_bytes: int  # Kept from an earlier run that was cut off.
    bytes_per_token: int = 0  # Of weights that generating one token reads.
    serve: str | None = None  # The command for vLLM, if the recipe was made for a machine.

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        costs = {
            name: getattr(self, name) for name in ("seconds", "peak_bytes", "resumed_bytes", "bytes_per_token", "serve")
        }
        return {"path": str(self.path), **self.size._asdict(), **costs}

    def __repr__(self) -> str:
        resumed = f", {size_text(self.resumed_bytes)} kept from an earlier run" if self.resumed_bytes else ""
        costs = f"{self.seconds:.1f} s, peak memory {size_text(self.peak_bytes)}{resumed}"
        lines = [repr(self.recipe), f"Wrote {self.path}: {self.size}, in {costs}"]
        lines.append(f"Each generated token reads {size_text(self.bytes_per_token)} of weights.")
        return "\n".join(filter(None, [*lines, self.serve]))


@with_shared_options
@explaining_full_disk()
def quantize(
    model: AnyModel,
    recipe: Recipe | PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    tokenizer: Any = None,
    target: str | None = None,
    rounding: str | None = None,
    fuse: bool | None = None,
    tensor_parallel: int | None = None,
    capability: Capability | None = None,
    runtime: str | None = None,
    repair: bool = False,
    gguf_base: PathLike | None = None,
    llama_cpp: PathLike | None = None,
    split_size: str | int | None = None,
    sensitivity: Sensitivity | PathLike | None = None,
    text: Text | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    own_samples: int | None = None,
    drop_shards: bool = False,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Write a checkpoint. A run that was cut off goes on where it stopped.

    Options left at None are the recipe's own. `weighted` and `gptq` use the analysis that the recipe came from if
    it is at hand, and otherwise analyze this model as the recipe records.

    Args:
        recipe: A `Recipe`, or anything that `Recipe.load` takes.
        out: A folder that is new, empty, or an earlier checkpoint of ours.
        rounding: "rtn", "weighted", "gptq" or "tuned".
        sensitivity: The analysis to round with, or its file.
        text: Text to analyze this model on, in place of the recipe's.
        drop_shards: Fetch a Hub model a shard at a time, and delete each when it is done. For rtn only.

    Returns:
        A checkpoint with `.path`, `.size` and `.recipe`. It can be used wherever a path can.

    Raises:
        WorkbenchError: If the recipe does not fit the model, its calibration text is not at hand, weights are not
            finite, `out` holds other files or another run is writing it, or the disk is too small.

    Example:
        >>> written = wb.quantize(model, "w8a16", "out/w8a16")
        >>> (written.path / "config.json").exists()
        True
    """
    began, folder = time.perf_counter(), as_path(out, "the path of a folder to write")
    recipe = Recipe.load(recipe).changed(
        target=target, rounding=rounding, fuse=fuse, tensor_parallel=tensor_parallel, capability=capability,
        runtime=runtime,
    )  # fmt: skip
    chosen, base = target_named(recipe.target), base_path(gguf_base, recipe.target)
    chosen.require_written()
    require_gguf_for([chosen.name], llama_cpp=llama_cpp, split_size=split_size)
    if (base or llama_cpp) and drop_shards:
        template = "--gguf-base" if base else "What --llama-cpp converts"
        raise WorkbenchError(f"{template} is compared with all of the model's weights. Leave out --drop-shards.")
    settings = Runtime.of(device, max_memory, trust_remote_code, llama_cpp, split_size)
    with opened(model, tokenizer, settings) as found, ExitStack() as stack:
        found.runtime.require_device()
        source, ranks = found.source, found.runtime.ranks
        require_free(folder, [*source.folders, *([base] if base else [])])
        if ranks.first:
            stack.enter_context(reserved(folder))
        inherit_tokenizer(found, recipe)
        planned = source.layout
        fitted = recipe.fitted(found.layout_for(chosen, base), repair=repair)
        plan, calibrated = _plan(recipe, fitted, source), needs_calibration(recipe, fitted)
        if not calibrated and any(option is not None for option in (text, samples, seq_len, own_samples)):
            require_no_text(recipe, text, deliberate=rounding is not None)
        if drop_shards and fitted.layout.untied:
            raise WorkbenchError(
                "This recipe unties the head, which reads the embedding twice. Leave out --drop-shards."
            )
        if drop_shards and calibrated:
            raise WorkbenchError(
                "--drop-shards reads each shard once, which is too few to calibrate. Use --rounding rtn and no input "
                "scales: modelopt's FP8 does without them from --capability 8.9."
            )
        _require_room(source, folder, fitted.size.bytes, drop_shards)
        require_loadable(fitted.target, fitted.layout, fitted.assignment)
        if not (drop_shards and source.unfetched) and found.settled_layout is not planned:
            with collected_notes():  # They have been given.
                fitted = recipe.fitted(found.layout_for(chosen, base), repair=repair)
            plan = _plan(recipe, fitted, source)
        side_files = side_files_for(found, chosen, fitted.layout)
        _warn_before_writing(found, recipe, fitted)

        hidden = stack.enter_context(staged(folder, source.folders)) if ranks.first else partial_folder(folder)
        if drop_shards and source.shards and source.unfetched:
            stack.enter_context(source.shards.downloading_into(hidden / WORK / f"shards-{source.stamp}-{ranks.rank}"))
            _require_true_tie(source)
        asked = Calibration.asked(samples, seq_len, seed, own_samples)
        analysis = calibrate(found, recipe, sensitivity, text, asked) if calibrated else None
        applied = as_applied(recipe, fitted, source, analysis)
        if ranks.first:
            given = None if analysis or sensitivity is None else Sensitivity.load(sensitivity)
            side_files = side_files.updated(record_seen_text(recipe, applied, given, folder, found.runtime.cache))
        resumed = _write(found.matching(fitted.layout), applied, fitted, plan, side_files, hidden)
    costs = time.perf_counter() - began, peak_memory(), resumed
    read = Sizer(fitted.layout, fitted.target).read_per_token(fitted.assignment)
    return Checkpoint(
        folder, applied, fitted.size, *costs, read, serve_line(applied, planned, shlex.quote(str(folder)))
    )


def require_gguf_for(targets: Sequence[str], **options: object) -> None:
    """Refuse options that only the gguf target has a use for, unless it is among the targets."""
    for name in (name for name, value in options.items() if value is not None and GGUF.name not in targets):
        raise WorkbenchError(Wording(f"{{{name}}} is for the gguf target. Pass {{target:gguf}}, or leave it out."))


def _plan(recipe: Recipe, fitted: Fitted, source: WeightSource) -> WritePlan:
    is_gguf = fitted.target.name == GGUF.name
    label = size_class(fitted.layout, fitted.size.bytes, recipe.facts.budget) if is_gguf else None
    return make_plan(fitted, source.decoded.tensors, label)


def _write(model: Model, recipe: Recipe, fitted: Fitted, plan: WritePlan, side_files: SideFiles, folder: Path) -> int:
    """This rank's share. Returns how many bytes an earlier run had already written."""
    ranks = model.runtime.ranks
    partial = PartialCheckpoint(folder, plan, _identity(model.source, plan, recipe, ranks), ranks)
    jobs = plan.share(ranks)
    own = {job.content.name for job in jobs}
    quantizer = Quantizer(model, fitted.target, rounding_named(recipe.rounding), recipe.analysis)
    weights = final_weights(quantizer, fitted.assignment, fitted.layout, own)
    model.unload()
    resumed = sum(map(int, ranks.exchange(b"%d" % write_weights(weights, fitted, jobs, partial, model.runtime))))
    if ranks.first:
        _write_side_files(side_files, recipe, fitted, plan, folder)
        read_back(folder, model, fitted, plan, weights)
    return resumed


def _require_room(source: WeightSource, folder: Path, size: int, drop_shards: bool) -> None:
    downloads = sorted(source.unfetched.values())
    if source.shards and not drop_shards:
        require_disk(source.shards.repository.folder, sum(downloads), "Without --drop-shards, the download")
    # A weight's scale can lie in a second shard.
    require_disk(folder, size - partial_bytes(folder) + (sum(downloads[-2:]) if drop_shards else 0))


def side_files_for(model: Model, target: Target, layout: Layout) -> SideFiles:
    """Return all that a checkpoint takes over from its source, with a first card."""
    source = model.source
    if shards := source.shards:
        model.side_files.require_tokenizer_if_offline(shards.repository)
    files = model.side_files.without(*(known.config.config_file for known in TARGETS.values()))
    files = target.codec.kept_side_files(files.for_checkpoint(source.config))
    return files.updated(first_card(files, target, layout, source.name if source.lineage.revision else None))


def _warn_before_writing(model: Model, recipe: Recipe, fitted: Fitted) -> None:
    source = model.source
    for name, recorded, read in recipe.facts.moved_commits(source):
        warn(
            f"The recipe was made on {name} at commit {recorded}, and this is {read}. "
            f"For that one, give {name}@{recorded}."
        )
    budget = recipe.facts.budget_bytes
    if fitted.target.takes_template and budget and budget < fitted.size.bytes and not recipe.layer_map.context.made_for:
        warn(
            f"The file has {fitted.size.bytes - budget:,} bytes more than the recipe's budget. If the recipe is as it "
            "was searched, the search counted other metadata: repeat it with this model and any --gguf-base at hand."
        )
    for note in fitted.target.rules.advice(set(fitted.assignment.values()), fitted.layout):
        warn(note)
    if shards := source.shards:
        unused = [
            file for file in shards.repository.files if file.endswith(".safetensors") and file not in shards.files
        ]
        if unused:
            warn(f"Not copied, as they are no part of the model's index: {brief(unused)}.")
    if not model.side_files.has_tokenizer and source.lineage.form == "memory":
        warn(f"No tokenizer was found for {source.name}, so the checkpoint has none. Pass tokenizer=.")
    elif source.adapter_in_memory and model.reference.tokenizer is None:
        warn("The checkpoint gets the base model's tokenizer and licence. If the adapter has its own, pass tokenizer=.")


def _identity(source: WeightSource, plan: WritePlan, applied: Recipe, ranks: Ranks) -> str:
    """Runs of one identity write the same bytes to the same places."""
    release = version("mixed-precision-workbench")
    headers = [xxhash.xxh3_128_hexdigest(header) for header in plan.files.headers.values()]
    rounding, *_ = ranks.exchange(rounding_named(applied.rounding).identity.encode())  # It may be new on each.
    return digest(release, source.stamp, plan.files.sizes, headers, len(plan.jobs), applied.to_json(), rounding)


def _require_true_tie(source: WeightSource) -> None:
    """Refuse a false tie.

    When shards are dropped, the plan is made before any is seen. A head that is no copy would then be lost.
    """
    for head, embedding in tied_copies(source.layout, source.decoded.tensors):
        if not source.are_equal(head, embedding):
            raise WorkbenchError(
                f"config.json ties {head} to the embedding, but their weights differ. Leave out --drop-shards."
            )


def _write_side_files(side_files: SideFiles, recipe: Recipe, fitted: Fitted, plan: WritePlan, folder: Path) -> None:
    target = fitted.target
    side_files.copy_to(folder)
    recipe.save(folder / RECIPE_FILE)
    files = target.codec.container.index_files(plan.files, target.codec.unindexed)
    files |= target.config.config_files(fitted.layout, fitted.assignment)
    for file in sorted(files, key=CONFIG.__eq__):  # Last: loaders take it as the mark of a model.
        write_json(folder / file, files[file])


# Keeping the checkpoint of a `run` that was cut off after writing it. Another would need its disk twice.


def quantize_once(model: Model, recipe: Recipe, out: Path, sensitivity: Sensitivity | None, base: Path | None) -> None:
    """Write the checkpoint, unless `out` holds all of this very one. The caller has reserved `out`."""
    with collected_notes():  # `quantize` gives them.
        side_files = side_files_for(model, recipe.configured_target, model.layout)
    job = digest(
        version("mixed-precision-workbench"),
        model.source.stamp,
        dict(zip(side_files, side_files.hashes(model.runtime.cache), strict=True)),
        base and file_stamp(recipe.configured_target.codec.container.find(base) or base),
        recipe.to_json(),
        rounding_named(recipe.rounding).identity,
        sensitivity and sensitivity.key,
        model.runtime.split_bytes,
    )
    if (earlier := Manifest.of(out)).job != job or not earlier.is_complete(out):
        with lending(out):
            quantize(model, recipe, out, sensitivity=sensitivity, gguf_base=base)
        Manifest.of(out).model_copy(update={"job": job}).save(out)


def kept_bytes(out: Path, budget: str | float | None) -> int:
    """The disk that a run at this budget can expect to find written. `quantize` asks again for what it then lacks."""
    with suppress(WorkbenchError):
        if (earlier := Manifest.of(out)).job and Recipe.load(out).facts.budget == (budget and str(budget)):
            return sum(earlier.sizes.values()) + partial_bytes(out)
    return partial_bytes(out)
