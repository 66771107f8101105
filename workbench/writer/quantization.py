"""`quantize`: from a model and a recipe to a checkpoint."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import INDEX, Source
from workbench.errors import WorkbenchError, warn
from workbench.model.memory import memory_limit
from workbench.recipe.fitting import Fitted
from workbench.recipe.recipe import RECIPE_FILE, Recipe, without_figures
from workbench.rounding.calibration import calibrate, needs_analysis
from workbench.rounding.quantizer import Quantizer
from workbench.runtime import distributed as ranks
from workbench.runtime.devices import choose_device, peak_memory
from workbench.sensitivity.table import Sensitivity
from workbench.targets import TARGETS, target_named
from workbench.targets.layer_map import LayerMap
from workbench.targets.sizes import Size
from workbench.text.documents import Text
from workbench.util.console import size_text
from workbench.util.files import PathLike, as_path, digest, require_disk, write_json
from workbench.util.html_repr import HtmlRepr
from workbench.util.names import brief
from workbench.writer.conversion import write_weights
from workbench.writer.folder import partial_bytes, partial_folder, require_free, staged
from workbench.writer.partial import WORK, PartialCheckpoint
from workbench.writer.plan import WritePlan, make_plan
from workbench.writer.reading_back import read_back


@dataclass(frozen=True, repr=False)
class Checkpoint(HtmlRepr):
    """A written checkpoint. It can be used wherever a path can."""

    path: Path
    recipe: Recipe  # As applied, with every layer named.
    size: Size
    seconds: float
    peak_bytes: int  # Of the whole process, so far.
    resumed_bytes: int  # Kept from an earlier run that was cut off.

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        costs = {name: getattr(self, name) for name in ("seconds", "peak_bytes", "resumed_bytes")}
        return {"path": str(self.path), **self.size._asdict(), **costs}

    def __repr__(self) -> str:
        resumed = f", {size_text(self.resumed_bytes)} kept from an earlier run" if self.resumed_bytes else ""
        costs = f"{self.seconds:.1f} s, peak memory {size_text(self.peak_bytes)}{resumed}"
        return f"{self.recipe!r}\nWrote {self.path}: {self.size}, in {costs}"


def quantize(
    model: PathLike,
    recipe: Recipe | PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    target: str | None = None,
    rounding: str | None = None,
    fuse: bool | None = None,
    tensor_parallel: int | None = None,
    repair: bool = False,
    sensitivity: Sensitivity | PathLike | None = None,
    text: Text | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    drop_shards: bool = False,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Write `model` under `recipe` (ours, another tool's config, or a preset's name) into the folder `out`.

    Options left at None are the recipe's own. `weighted` and `gptq` use the analysis that the recipe came from
    if it is at hand, and otherwise analyze this model as the recipe records, or on `text`.
    A run that was cut off goes on where it stopped. With `drop_shards`, a Hub model is fetched a shard at a time.
    """
    began, folder, limit = time.perf_counter(), as_path(out), memory_limit(max_memory)
    choose_device(device)
    recipe = Recipe.load(recipe).changed(target=target, rounding=rounding, fuse=fuse, tensor_parallel=tensor_parallel)
    target_named(recipe.target).require_weights()
    source = Source(model)
    require_free(folder, source.folder)
    fitted = recipe.fitted(source.layout, repair=repair)
    plan, team = make_plan(fitted, source.decoded.tensors), ranks.current()
    calibrated = needs_analysis(recipe.rounding, fitted.assignment)
    if drop_shards and calibrated:
        raise WorkbenchError("--drop-shards reads each shard once, which is too few to calibrate. Use --rounding rtn.")
    _require_room(source, folder, fitted.size.bytes, drop_shards)
    for note in fitted.target.advice(set(fitted.assignment.values()), fitted.layout):
        warn(note)
    if unused := [file for file in source.files if file.endswith(".safetensors") and file not in source.shards]:
        warn(f"Not copied, as they are no part of the model's index: {brief(unused)}.")

    with staged(folder, source.folder) if team.first else nullcontext(partial_folder(folder)) as hidden:
        if drop_shards and source.unfetched:
            source.pass_through(hidden / WORK / f"shards-{source.stamp}-{team.rank}")
        if team.first:
            _require_true_tie(source)
        analysis = None
        if calibrated:
            counts = {"samples": samples, "seq_len": seq_len, "seed": seed}
            options = {"device": device, "trust_remote_code": trust_remote_code, "max_memory": max_memory}
            analysis = calibrate(source, recipe, sensitivity, text, counts, **options)
        quantizer = Quantizer(source, fitted.target, recipe.rounding, analysis, device, trust_remote_code, limit)
        applied, jobs = _as_applied(recipe, fitted, source, analysis), plan.share(team)
        partial = PartialCheckpoint(hidden, plan, _identity(source, plan, applied), team)
        own = {job.content.name for job in jobs}
        quantizer.prepare_for({name: scheme for name, scheme in fitted.assignment.items() if name in own})
        quantizer.release_model()
        resumed = sum(map(int, team.exchange(b"%d" % write_weights(jobs, fitted, quantizer, partial))))
        if team.first:
            _write_side_files(source, plan, fitted, applied, hidden)
            read_back(hidden, plan, jobs, fitted, quantizer)
    return Checkpoint(folder, applied, fitted.size, time.perf_counter() - began, peak_memory(), resumed)


def _require_room(source: Source, folder: Path, size: int, drop_shards: bool) -> None:
    downloads = sorted(source.unfetched.values())
    if not drop_shards:
        require_disk(source.folder, sum(downloads), "Without --drop-shards, the download")
    # A weight's scale can lie in a second shard.
    require_disk(folder, size - partial_bytes(folder) + (sum(downloads[-2:]) if drop_shards else 0))


def _identity(source: Source, plan: WritePlan, applied: Recipe) -> str:
    """Runs of one identity write the same bytes to the same places."""
    release = version("mixed-precision-workbench")
    return digest(release, source.stamp, plan.file_sizes, len(plan.jobs), applied.to_json())


def _require_true_tie(source: Source) -> None:
    """A config can claim a tie that the weights do not have, and dropping the head would then lose it."""
    layout, reader, tensors = source.layout, Reader(source), source.decoded.tensors
    for name in (name for name in layout.dropped if layout.tied and len(tensors[name].shape) == 2):
        embedding = next(layer for layer in layout.layers if layer.kind == "embedding")
        specs = (reader.runs(layer, 1024) for layer in (embedding, embedding._replace(tensor=name)))
        if tensors[name].shape != (embedding.rows, embedding.columns) or not all(map(torch.equal, *specs)):
            raise WorkbenchError(
                f"config.json ties {name} to the embedding, but their weights differ. Set tie_word_embeddings to false."
            )


def _as_applied(recipe: Recipe, fitted: Fitted, source: Source, analysis: Sensitivity | None) -> Recipe:
    """The recipe with every layer named, and without figures that belong to other weights or settings."""
    provenance, layout = dict(recipe.provenance), source.layout
    facts = {"model": layout.name, "architecture": layout.architecture, "bytes": fitted.size.bytes}
    facts |= {"bpw": round(fitted.size.bpw, 4), **(analysis.origin if analysis else {})}
    if "fingerprint" in provenance and provenance["fingerprint"] != source.fingerprint:
        provenance["searched_on"] = provenance.get("searched_on", provenance.get("model"))
        provenance = {key: value for key, value in provenance.items() if key not in ("fingerprint", "analysis")}
    if "searched_on" in provenance or any(provenance.get(key) != facts[key] for key in facts if key != "model"):
        provenance = without_figures(provenance)
    return replace(recipe, layer_map=LayerMap.explicit(layout, fitted.assignment), provenance=provenance | facts)


def _write_side_files(source: Source, plan: WritePlan, fitted: Fitted, applied: Recipe, folder: Path) -> None:
    source.copy_side_files(folder, {target.config_file for target in TARGETS.values()})
    applied.save(folder / RECIPE_FILE)
    if len(plan.headers) > 1:
        write_json(folder / INDEX, plan.index(fitted.target.unindexed))
    configs = fitted.target.config_files(fitted.layout, fitted.assignment)
    for file in sorted(configs, key="config.json".__eq__):  # Last: loaders take it as the mark of a model.
        write_json(folder / file, configs[file])
