"""`quantize`: from a model and a recipe to a checkpoint."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import INDEX, Source
from workbench.core.conversion import write_weights
from workbench.core.folder import require_disk, require_free, staged
from workbench.core.plan import Plan, make_plan
from workbench.core.written import WrittenWeights
from workbench.devices import choose_device
from workbench.errors import WorkbenchError, warn
from workbench.files import PathLike, as_path, write_json
from workbench.names import brief
from workbench.recipe.fitting import Fitted
from workbench.recipe.recipe import RECIPE_FILE, Recipe, without_figures
from workbench.rich import Rich
from workbench.rounding.calibration import calibrate, needs_analysis
from workbench.rounding.rounder import Rounder
from workbench.sensitivity.table import Sensitivity
from workbench.targets import TARGETS, target_named
from workbench.targets.layer_map import LayerMap
from workbench.targets.sizes import Size
from workbench.text.documents import Text

_DECODED_SAMPLES = 4


@dataclass(frozen=True, repr=False)
class Checkpoint(Rich):
    """A written checkpoint. It can be used wherever a path can."""

    path: Path
    recipe: Recipe  # As applied, with every layer named.
    size: Size
    seconds: float

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.path), **self.size._asdict(), "seconds": self.seconds}

    def __repr__(self) -> str:
        return f"Wrote {self.path}: {self.size}, in {self.seconds:.1f} s\n{self.recipe!r}"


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
    device: str = "auto",
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Write `model` under `recipe` (ours, another tool's config, or a preset's name) into the folder `out`.

    Options left at None are the recipe's own. `weighted` and `gptq` use the analysis that the recipe came from
    if it is at hand, and otherwise analyze this model as the recipe records, or on `text`.
    """
    began, folder = time.perf_counter(), as_path(out)
    choose_device(device)
    recipe = Recipe.load(recipe).changed(target=target, rounding=rounding, fuse=fuse, tensor_parallel=tensor_parallel)
    target_named(recipe.target).require_weights()
    source = Source(model)
    require_free(folder, source.folder)
    fitted = recipe.fitted(source.layout, repair=repair)
    plan = make_plan(fitted)
    require_disk(folder, fitted.size.bytes)
    _require_true_tie(source)
    for note in fitted.target.advice(set(fitted.assignment.values()), fitted.layout):
        warn(note)
    if unused := [file for file in source.files if file.endswith(".safetensors") and file not in source.shards]:
        warn(f"Not copied, as they are no part of the model's index: {brief(unused)}.")

    with staged(folder, source.folder) as draft:
        analysis = None
        if needs_analysis(recipe.rounding, fitted.assignment):
            counts = {"samples": samples, "seq_len": seq_len, "seed": seed}
            options = {"device": device, "trust_remote_code": trust_remote_code}
            analysis = calibrate(source, recipe, sensitivity, text, counts, **options)
        rounder = Rounder(source, fitted.target, recipe.rounding, analysis, device, trust_remote_code)
        rounder.prepare_for(fitted.assignment)
        rounder.release_model()
        write_weights(plan, fitted, rounder, draft)
        applied = _as_applied(recipe, fitted, source, analysis)
        _write_side_files(source, plan, fitted, applied, draft)
        _read_back(draft, plan, fitted, rounder)
    return Checkpoint(folder, applied, fitted.size, time.perf_counter() - began)


def _require_true_tie(source: Source) -> None:
    """A config can claim a tie that the weights do not have, and dropping the head would then lose it."""
    layout, reader = source.layout, Reader(source)
    for name in (name for name in layout.dropped if layout.tied and len(source.tensors[name].shape) == 2):
        embedding = next(layer for layer in layout.layers if layer.kind == "embedding")
        if not torch.equal(reader.tensor(name), reader.stored(embedding)):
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


def _write_side_files(source: Source, plan: Plan, fitted: Fitted, applied: Recipe, folder: Path) -> None:
    for file in (file for file in source.side_files if file not in {t.config_file for t in TARGETS.values()}):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.fetch(file), folder / file)
    applied.save(folder / RECIPE_FILE)
    if len(plan.headers) > 1:
        write_json(folder / INDEX, plan.index(fitted.target.unindexed))
    configs = fitted.target.config_files(fitted.layout, fitted.assignment)
    for file in sorted(configs, key="config.json".__eq__):  # Last: loaders take it as the mark of a model.
        write_json(folder / file, configs[file])


def _read_back(folder: Path, plan: Plan, fitted: Fitted, rounder: Rounder) -> None:
    """Check headers, config and size in full, and decode a few layers."""
    written = WrittenWeights(folder, fitted.layout)
    by_scheme = {scheme: fitted.layout.by_name[name] for name, scheme in fitted.assignment.items()}
    checks = {
        "tensors": written.tensors == plan.tensors,
        "config": written.assignment == fitted.assignment,
        "size": written.bytes == fitted.size.bytes,
    }
    for scheme, layer in list(by_scheme.items())[:_DECODED_SAMPLES]:
        expected = rounder.values(layer, scheme).cpu()
        checks[layer.name] = all(checks.values()) and torch.allclose(written.layer(layer), expected, 1e-5, 1e-9)
    if wrong := [name for name, right in checks.items() if not right]:
        raise WorkbenchError(
            f"Read back, the checkpoint differs from the recipe in its {wrong[0]}, so it was not kept. "
            "Check the disk; if it is sound, please report this."
        )
