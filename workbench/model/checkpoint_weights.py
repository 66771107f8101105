"""Reading a written checkpoint by its own config, as a loader would."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoint.attention import CacheScales, attention_modules, scale_names
from workbench.checkpoint.layout import Layer, Layout, without_tensors
from workbench.checkpoint.placement import is_run, placement_of
from workbench.checkpoint.places import open_repository
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.repository import CONFIG, RECIPE_FILE
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.checkpoint.ties import HEAD, as_written
from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.weights import Weights
from workbench.recipe.checkpoint_config import checkpoint_config
from workbench.recipe.recipe import Recipe
from workbench.schemes.grids import Grid
from workbench.schemes.inputs import input_grid
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import target_named
from workbench.targets.container import TensorSpec
from workbench.targets.settings import is_fp8_cache, unapplied_settings
from workbench.targets.target import Target

UNAPPLIED = "which we do not apply, so a KL from us would not be its own. Evaluate it in its runtime."
FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


class WrittenWeights(Weights):
    """A checkpoint's weights, decoded, under the names of its source's layout."""

    files: TensorFiles
    layout: Layout  # The source's, with all that sizes another mix in this checkpoint's files.
    target: Target
    assignment: dict[str, Scheme]
    dtype: str  # What loaders run it in.
    cache: Mapping[int, CacheScales] = MappingProxyType({})  # Of the blocks whose KV cache is served in FP8.
    absent: Collection[str] = ()  # The source's layers and other tensors that it may lack, and does.

    @cached_property
    def held_layout(self) -> Layout:
        """The layout without what the checkpoint lacks, so that other mixes are sized over the same tensors."""
        return without_tensors(self.layout, self.absent)

    def cache_scales(self, block: int) -> CacheScales | None:
        return self.cache.get(block)

    def tag(self, content: Layer | str) -> Hashable:
        return self

    def stored(self, name: str) -> Tensor:
        return self.files.read(name, 0, self.files.tensors[name].shape)

    def rows_held(self, layer: Layer) -> int:
        """A format may leave out the last rows of an embedding, which no token names."""
        return layer.rows


class CheckpointWeights(WrittenWeights):
    """Of a folder with a config.json."""

    def __init__(self, folder: Path, model: Model) -> None:
        """`model` is the one that the checkpoint was made from."""
        checkpoint = open_repository(folder)
        self.config = checkpoint_config(checkpoint)
        recipe = Recipe.from_json(self.config, checkpoint.name)
        self._codec = target_named(recipe.target).decoder
        self.files = self._codec.container.open(checkpoint, self._codec.unindexed)
        layout = model.reader.source.layout  # The reader has settled it.
        layout = self.layout = as_written(layout, self._has_own_head(layout), self._fp8_blocks(recipe, layout))
        super().__init__(model.matching(layout).reader)
        self.assignment = {
            name: s for name, s in recipe.completed(self.files).resolved(layout).schemes.items() if s.quantized
        }
        schemes = set(self.assignment.values())
        target = recipe.configured_target.suited_to(schemes)
        self.target = target.with_capability(target.rules.capability_for(schemes))
        if unknown := sorted(scheme.label for scheme in schemes if not self.target.rules.holds(scheme)):
            raise WorkbenchError(f"{folder} holds {unknown[0]}, which we cannot decode. Evaluate it in its runtime.")
        self._require_applied_settings(folder)
        # Other tools keep the source's names where we write those that the model has in memory.
        self._renamed = {layout.full_name(name): name for name in self.files.tensors}
        self._others = {
            tensor.name: self._as_stored(self._codec.other_spec(tensor, layout))
            for tensor in self._codec.others(layout)
        }
        self._leave_out_absent(optional_towers="quantization" in checkpoint.config)
        specs = [spec for layer in layout.layers if layer.name not in self.absent for spec in self._specs(layer)]
        for spec in (*specs, *self._others.values()):
            found = self.files.tensors.get(spec.name)
            if found is None or found.shape != spec.whole_shape:
                raise WorkbenchError(
                    f"{folder} is not a quantization of {layout.name} as its config describes: it has no "
                    f"{spec.name} of shape {list(spec.whole_shape)}. Give the model that it was made from."
                )
        for spec in specs:
            dtype = self.files.tensors[spec.name].dtype
            if dtype != spec.dtype and not {dtype, spec.dtype} <= FLOATS.keys() and spec.row_axis is not None:
                raise WorkbenchError(
                    f"{spec.name} in {folder} is {dtype}, and we decode it only as {spec.dtype}. "
                    "Evaluate it in its runtime."
                )
        # The tensors that nothing here decodes.
        self.unread = sorted(self.files.tensors.keys() - {spec.name for spec in (*specs, *self._others.values())})
        stored = (self.files.tensors[self._specs(x)[0].name].dtype for x in layout.layers if x.is_input_embedding)
        self.dtype = stated_dtype(checkpoint.config) or FLOATS.get(next(stored, ""), FLOATS[layout.dtype])
        scales = self._codec.cache_scales(layout)
        self.cache = {b: CacheScales(*(float(self.tensor(x)) for x in scales.get(b, ()))) for b in layout.fp8_cache}

    def _leave_out_absent(self, optional_towers: bool) -> None:
        """mlx-lm saves a vision-language model without its towers, and loads it so."""

        def may_lack(content: Layer | str, spec: TensorSpec) -> bool:
            is_spare = spec.name not in self.files.tensors and not spec.name.endswith(("k_scale", "v_scale"))
            return is_spare and ((optional_towers and is_tower(spec.name)) or not is_run(self.layout, content))

        layers = [
            x.name for x in self.layout.layers if (specs := self._specs(x)) and all(may_lack(x, s) for s in specs)
        ]
        self.absent = {*layers, *(name for name, spec in self._others.items() if may_lack(name, spec))}
        self._others = {name: spec for name, spec in self._others.items() if name not in self.absent}
        self.assignment = {name: scheme for name, scheme in self.assignment.items() if name not in self.absent}

    @cached_property
    def quantized_modules(self) -> dict[str, Layer]:
        """By their names in the files."""
        layers = (self.layout.by_name[name] for name in self.assignment)
        return {self._specs(layer)[0].name.rpartition(".")[0]: layer for layer in layers}

    def layer(self, layer: Layer) -> Tensor:
        if layer.name in self.absent:
            return super().layer(layer)
        specs = self._specs(layer)
        tensors = [self._read(spec) for spec in specs]
        if layer.name in self.assignment:
            return self._finite(self._codec.decode(tensors, self.assignment[layer.name]), specs)
        stored = self._finite(self._codec.encode_plain(tensors[0], layer, self.layout), specs)
        return stored.T if layer.transposed else stored

    def tensor(self, name: str) -> Tensor:
        if name in self.absent:
            return super().tensor(name)
        if name not in self._others and (placement := placement_of(self.layout)):
            return placement.made(name, self.tensor)
        return self._finite(self._read(self._others[name]), [self._others[name]])

    def input_grid(self, layer: Layer) -> Grid | None:
        scheme = self.assignment.get(layer.name, FULL)
        scale = self._codec.decode_input_scale(self._read(self._specs(layer)[-1]), layer) if scheme.calibrated else None
        return input_grid(scheme, scale)

    def _has_own_head(self, source: Layout) -> bool:
        """Whether the checkpoint unties a head to quantize it or the embedding. A plain copy is still a tie."""
        names = self.files.tensors
        if not source.tied or self.files.repository.config.get("tie_word_embeddings") is not False:
            return False
        head = {name for name in names if name.startswith(f"{HEAD}.")}
        table = next(layer.name for layer in source.layers if layer.is_input_embedding)
        return bool(head) and (head != {f"{HEAD}.weight"} or f"{table}.weight_packed" in names)

    def _fp8_blocks(self, configured: Recipe, source: Layout) -> tuple[int, ...]:
        """Our recipe says which the serve line leaves out. The config alone turns on all."""
        checkpoint, everywhere = self.files.repository, is_fp8_cache(configured.layer_map.context.kv_cache)
        if RECIPE_FILE in checkpoint.files:
            with suppress(WorkbenchError):  # No loader reads that file.
                if blocks := Recipe.load(checkpoint.fetch(RECIPE_FILE)).as_written(source).fp8_cache:
                    return blocks
        if everywhere and configured.configured_target.rules.cache_scales:
            names = [name for module in attention_modules(source).values() for name in scale_names(module)]
            if not names or not all(source.full_name(name) in self.files.tensors for name in names):
                raise WorkbenchError(
                    f"{checkpoint.name} sets kv_cache_scheme without a scale for each block, {UNAPPLIED}"
                )
            return tuple(attention_modules(source))
        return ()

    def _require_applied_settings(self, folder: Path) -> None:
        if keys := unapplied_settings(self.target.name, self.config):
            ours = self.target.config.config_files(self.layout, self.assignment)[CONFIG]
            applied = set(unapplied_settings(self.target.name, ours))  # Whatever our own writer would set is.
            if keys := [key for key in keys if key not in applied]:
                raise WorkbenchError(f"The config of {folder} sets {'; '.join(keys[:4])}, {UNAPPLIED}")

    def _finite(self, values: Tensor, specs: Sequence[TensorSpec]) -> Tensor:
        """`values` were decoded from `specs`."""
        if not values.is_floating_point() or not values.numel():
            return values
        limit = torch.finfo(torch.float16 if self.dtype == "float16" else torch.float32).max
        wide = values.float() if values.element_size() == 1 else values
        if all(abs(float(extreme)) <= limit for extreme in wide.aminmax()):
            return values
        name = self.files.repository.name
        for spec in (spec for spec in specs if not self._read(spec).float().isfinite().all()):
            raise WorkbenchError(f"{spec.name} in {name} holds NaN or infinite values. Download or write it again.")
        raise WorkbenchError(
            f"The weights in {specs[0].name} are not finite in {self.dtype}, in which {name} runs. "
            "Convert the source to bfloat16, and quantize it again."
        )

    def _specs(self, layer: Layer) -> list[TensorSpec]:
        return list(map(self._as_stored, self._codec.specs(layer, self.assignment.get(layer.name, FULL), self.layout)))

    def _as_stored(self, spec: TensorSpec) -> TensorSpec:
        return spec if spec.name in self.files.tensors else spec._replace(name=self._renamed.get(spec.name, spec.name))

    def _read(self, spec: TensorSpec) -> Tensor:
        if spec.turns == 1:
            return self.files.read(spec.name, spec.slot * math.prod(spec.shape), spec.shape)
        shape = spec.whole_shape[1:]
        return self.files.read(spec.name, spec.slot * math.prod(shape), shape)[spec.turn :: spec.turns].contiguous()


def stated_dtype(config: Mapping[str, Any]) -> str | None:
    sections = (section for section in (config, config.get("text_config")) if isinstance(section, Mapping))
    stated = (str(section.get(key)).removeprefix("torch.") for section in sections for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in stated if dtype in FLOATS.values()), None)
