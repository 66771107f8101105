"""`simulate`, and recipes that are measured in memory as the checkpoints that they would give."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.decoding import torch_dtype
from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import Wording, WorkbenchError, collected_notes
from workbench.evaluation.locating import as_place, as_recipe
from workbench.evaluation.opening import measured_with, open_checkpoint, optional_part
from workbench.model.checkpoint_weights import FLOATS
from workbench.model.divergence import Reference, TokenScores
from workbench.model.model import AnyModel, Model, opened
from workbench.model.skeleton import whole_model
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Calibration
from workbench.recipe.recipe import Recipe
from workbench.rounding.calibration import calibrate, inherit_tokenizer, needs_calibration
from workbench.rounding.quantizer import Grids, QuantizedWeights, Quantizer
from workbench.rounding.tuned import final_weights
from workbench.runtime.cache import Cache
from workbench.runtime.devices import Linear, free_memory
from workbench.runtime.settings import Runtime
from workbench.schemes.grids import Grid
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FULL
from workbench.sensitivity.table import Sensitivity
from workbench.targets.container import TensorSpec
from workbench.targets.target import Sizer
from workbench.targets.weights import WrittenWeights
from workbench.text.seen import SeenText
from workbench.util.console import size_text
from workbench.util.files import PathLike
from workbench.util.options import with_shared_options
from workbench.writer.applied import as_applied, seen_text_for


@with_shared_options
def simulate(
    model: AnyModel,
    recipe: Recipe | PathLike,
    *,
    tokenizer: Any = None,
    sensitivity: Sensitivity | PathLike | None = None,
    dtype: Any = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """Return a transformers model whose plain Linears hold the quantized weights. Nothing is written.

    It shares no memory with `model`, and is as large as that. Routed experts are separate Linears. Inputs and a KV
    cache that the runtime would round are rounded by hooks.

    Args:
        recipe: A recipe, its file, a preset or a search result, of any target; or anyone's checkpoint of `model`.
        sensitivity: The analysis to round with, or its file, if it is not the recipe's own or not in the cache.
        dtype: "float32", which holds the weights exactly, or "bfloat16". By default the first on a CPU, and the
            second on a GPU.
        max_memory: The memory for rounding. The model itself is returned whole.

    Raises:
        WorkbenchError: If the recipe does not fit the model, the checkpoint is one that we cannot decode, or the
            model does not fit in the device's memory.

    Example:
        >>> simulated = wb.simulate(model, found.recipe)
        >>> type(simulated.model.layers[0].mlp.down_proj).__name__
        'Linear'
    """
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as found:
        require_runnable(found.layout, found.runtime.trust_remote_code)
        runtime = _in_dtype(found.runtime, dtype)
        needed = runtime.dtype.itemsize * sum(layer.weights for layer in found.layout.layers)
        if needed > (free := free_memory(runtime.device, runtime.ranks)):
            raise WorkbenchError(
                f"{found.layout.name} takes {size_text(needed)} as a whole, and {size_text(free)} are free. "
                + Wording(
                    "Give another {device} or {dtype}, or measure the recipe with `evaluate`, which can stream it."
                )
            )
        weights: WrittenWeights | None
        if unwritten := as_recipe(recipe):
            round_all([simulated := SimulatedCheckpoint(unwritten, found, sensitivity)])
            weights = simulated.weights
        elif (weights := (checkpoint := open_checkpoint(as_place(recipe), found)).weights) is None:
            raise WorkbenchError(f"{checkpoint.why_undecoded}. So load it with transformers' from_pretrained.")
        shaped = found.matching(weights.layout)
        shaped.unload()
        module = whole_model(shaped.source, runtime, weights)
        _make_ordinary(module, found)
    return module


def _in_dtype(runtime: Runtime, dtype: object) -> Runtime:
    usual = "bfloat16" if runtime.device.type == "cuda" else "float32"
    if (name := str(dtype or usual).removeprefix("torch.")) not in ("float32", "bfloat16"):
        raise WorkbenchError(f"The dtype is {dtype!r}. Use 'float32' or 'bfloat16'.")
    return replace(runtime, dtype_name=name)


def _make_ordinary(module: Any, source: Model) -> None:
    """Give it what `from_pretrained` would: torch's own Linears, the source's name, and its settings for generating."""
    from transformers import GenerationConfig

    for part in module.modules():
        if type(part) is Linear:
            part.__class__ = torch.nn.Linear  # type: ignore[assignment]
    module.name_or_path = module.config._name_or_path = source.source.location
    if (file := "generation_config.json") in source.side_files:
        with suppress(ValueError):  # As transformers does, which then goes by the model's config.
            module.generation_config = GenerationConfig.from_dict(json.loads(source.side_files.read(file)))


class _UnwrittenWeights(WrittenWeights):
    """A recipe's weights, with those that stay at 16 bits in the type that the files would give them."""

    def __init__(self, model: Model, fitted: Fitted, quantizer: Quantizer) -> None:
        super().__init__(model.reader)
        self.layout, self.target, self.assignment = fitted.layout, fitted.target, fitted.assignment
        self.dtype, scales = FLOATS[fitted.layout.dtype], quantizer.cache_scales(fitted.layout)
        self.cache = {block: scales[block] for block in fitted.layout.fp8_cache}
        self.rounded = QuantizedWeights(model, self.assignment, quantizer, self.cache)  # `round_all` finishes them.
        codec = self.target.codec
        self.other_specs = {tensor.name: codec.other_spec(tensor, self.layout) for tensor in codec.others(self.layout)}

    def tag(self, content: Layer | str) -> Hashable:
        return self.rounded.tag(content) or self.target.name

    def layer(self, layer: Layer) -> Tensor:
        specs = [] if layer.name in self.assignment else self.target.codec.specs(layer, FULL, self.layout)
        return _as_stored(self.rounded.layer(layer), next(iter(specs), None))

    def tensor(self, name: str) -> Tensor:
        return _as_stored(self.rounded.tensor(name), self.other_specs.get(name))

    def input_grid(self, layer: Layer) -> Grid | None:
        return self.rounded.input_grid(layer)


def _as_stored(values: Tensor, spec: TensorSpec | None) -> Tensor:
    return values.to(torch_dtype(spec.dtype)) if spec and spec.dtype in FLOATS else values


class SimulatedCheckpoint:
    """A recipe in the place of an `OpenedCheckpoint`. `round_all` comes before any use of its weights."""

    place = None

    def __init__(self, recipe: Recipe, model: Model, sensitivity: Sensitivity | PathLike | None = None) -> None:
        inherit_tokenizer(model, recipe)
        try:
            layout = model.layout_for(recipe.configured_target, layout=model.settled_layout)
        except WorkbenchError as error:
            raise WorkbenchError(f"Its {recipe.target} file cannot be sized. " + error.message) from error
        fitted = recipe.fitted(layout)
        analysis = None
        if needs_calibration(recipe, fitted):
            with collected_notes():  # They were given when the analysis was made.
                analysis = calibrate(model, recipe, sensitivity, None, Calibration())
        applied, shaped = as_applied(recipe, fitted, model.source, analysis), model.matching(fitted.layout)
        given = None if analysis or sensitivity is None else Sensitivity.load(sensitivity)
        self._seen, _ = seen_text_for(recipe, applied, given, model.runtime.cache)
        self.format, self.nbytes = recipe.target, fitted.size.bytes
        self.recipe = replace(applied, analysis=applied.analysis or recipe.analysis)
        self.quantizer = Quantizer(shaped, fitted.target, rounding_named(recipe.rounding), analysis)
        self.weights = _UnwrittenWeights(shaped, fitted, self.quantizer)

    def content_hash(self, cache: Cache) -> None:
        return None

    def seen_text(self, cache: Cache, at_hand: Sensitivity | None = None) -> SeenText:
        return self._seen

    def measured(
        self, reference: Reference, prompts: Sequence[Sequence[int]] = ()
    ) -> tuple[TokenScores, list[list[int]]]:
        return measured_with(self.weights, "This recipe's checkpoint", reference, prompts)

    def optional_bytes(self, layout: Layout) -> Counter[str]:
        """Return the bytes that its files would hold of each part that a checkpoint may lack."""
        weights = self.weights
        sizer, found = Sizer(weights.layout, weights.target), Counter[str]()
        sizes = {x.name: sizer.split([x], weights.assignment.get(x.name, FULL))[0] for x in weights.layout.layers}
        for name, size in (sizes | {name: spec.nbytes for name, spec in weights.other_specs.items()}).items():
            if part := optional_part(name, layout):
                found[part] += size
        return found


def round_all(checkpoints: Iterable[SimulatedCheckpoint]) -> None:
    """Round their layers, in one pass of the model for all that share an analysis and a rounding."""
    pairs = [(own.quantizer, own.weights) for own in checkpoints]
    passes: dict[object, tuple[Quantizer, list[Grids]]] = {}
    for quantizer, weights in (pair for pair in pairs if pair[0].rounding.needs_hessians):
        wanted = {weights.layout.by_name[name]: [scheme] for name, scheme in weights.assignment.items()}
        passes.setdefault((quantizer.model, quantizer.key[1:]), (quantizer, []))[1].append(quantizer.grids(wanted))
    for quantizer, grids in passes.values():
        quantizer.prepare(*grids)
    for quantizer, weights in pairs:
        weights.rounded = final_weights(quantizer, weights.assignment, weights.layout)
