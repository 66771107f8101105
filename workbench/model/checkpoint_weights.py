"""Reading a written checkpoint by its own config, as a loader would."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.attention import CacheScales, attention_modules, scale_names
from workbench.checkpoint.config import is_text_form
from workbench.checkpoint.hub import open_repository
from workbench.checkpoint.layout import HEAD, Layer, Layout, as_written, with_prefix
from workbench.checkpoint.placement import is_run, placement_of
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, Repository
from workbench.checkpoint.tensor_files import SafetensorsFiles
from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.recipe.recipe import Recipe, checkpoint_config
from workbench.runtime.devices import solving_device
from workbench.schemes.floats import input_grid
from workbench.schemes.grids import Grid, unpack
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import model_file, target_named
from workbench.targets.container import TensorSpec
from workbench.targets.settings import Packing, is_fp8_cache, packing_of, unapplied_settings
from workbench.targets.weights import WrittenWeights

UNAPPLIED = "which we do not apply, so a KL from us would not be its own. Evaluate it in its runtime."
FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


class WrongShapeError(WorkbenchError):
    """A tensor contradicts the config. transformers would load it all the same, and decode it wrongly."""


class CheckpointWeights(WrittenWeights):
    """These are the weights of a folder with a config.json."""

    def __init__(self, folder: Path, model: Model) -> None:
        """`model` is the one that the checkpoint was made from."""
        checkpoint = open_repository(folder)
        self.config = checkpoint_config(checkpoint)
        recipe = Recipe.from_json(self.config, checkpoint.name)
        self._codec = target_named(recipe.target).decoder
        self.files = self._codec.container.open(checkpoint, self._codec.unindexed)
        layout = model.reader.source.layout  # The reader has settled it.
        layout = self.layout = as_written(layout, self._has_own_head(layout), self._fp8_blocks(recipe, layout))
        super().__init__(model.matching(layout).reader, solving_device(model.runtime.device))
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
                raise (WorkbenchError if found is None else WrongShapeError)(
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
        """The quantized layers by their names in the files."""
        layers = (self.layout.by_name[name] for name in self.assignment)
        return {self._specs(layer)[0].name.rpartition(".")[0]: layer for layer in layers}

    def layer(self, layer: Layer) -> Tensor:
        if layer.name in self.absent:
            return super().layer(layer)
        specs = self._specs(layer)
        if not specs[0].scatter:
            return self._decoded(layer, specs)
        values = torch.empty(layer.rows, layer.columns, device=self.device)
        for rows, own in groupby(specs, attrgetter("scatter.rows")):
            values[list(rows)] = self._decoded(layer, list(own)).float()
        return values

    def _decoded(self, layer: Layer, specs: Sequence[TensorSpec]) -> Tensor:
        tensors = [self._read(spec).to(self.device) for spec in specs]
        if layer.name in self.assignment:
            return self._finite(self._codec.decode(tensors, self.assignment[layer.name]), specs)
        stored = self._finite(self._codec.encode_plain(tensors[0], layer, self.layout), specs)
        return stored.T if layer.transposed else stored

    def tensor(self, name: str) -> Tensor:
        if name in self.absent:
            return super().tensor(name)
        return self._codec.decode_other(name, self._other, self.layout)

    def _other(self, name: str) -> Tensor:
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
        if all(abs(extreme) <= limit for extreme in torch.stack(wide.aminmax()).tolist()):
            return values
        name = self.files.repository.name
        for spec in (spec for spec in specs if not self._read(spec).float().isfinite().all()):
            raise WorkbenchError(f"{spec.name} in {name} holds NaN or infinite values. Download or write it again.")
        raise WorkbenchError(
            f"The weights in {specs[0].name} are not finite in {self.dtype}, in which {name} runs. "
            "Convert the source to bfloat16, and quantize it again."
        )

    def _specs(self, layer: Layer) -> list[TensorSpec]:
        specs = self._codec.specs(layer, self.assignment.get(layer.name, FULL), self.layout)
        # What a layer has in a further file are copies for another loader, which other tools do not write.
        held = (spec for spec in specs if spec.file == specs[0].file or spec.name in self.files.tensors)
        return list(map(self._as_stored, held))

    def _as_stored(self, spec: TensorSpec) -> TensorSpec:
        return spec if spec.name in self.files.tensors else spec._replace(name=self._renamed.get(spec.name, spec.name))

    def _read(self, spec: TensorSpec) -> Tensor:
        if spec.scatter:  # In a folder its places are next to each other.
            return self.files.read(spec.name, spec.scatter.places[0] * spec.shape[1], spec.shape)
        if spec.turns == 1:
            return self.files.read(spec.name, spec.slot * math.prod(spec.shape), spec.shape)
        shape = spec.whole_shape[1:]
        return self.files.read(spec.name, spec.slot * math.prod(shape), shape)[spec.turn :: spec.turns].contiguous()


def stated_dtype(config: Mapping[str, Any]) -> str | None:
    sections = (section for section in (config, config.get("text_config")) if isinstance(section, Mapping))
    stated = (str(section.get(key)).removeprefix("torch.") for section in sections for key in ("dtype", "torch_dtype"))
    return next((dtype for dtype in stated if dtype in FLOATS.values()), None)


# Reading the integer packings of other tools, which we do not write: GPTQ, AWQ, and their kin.
#
# What a layer holds is read from its tensors. The config says only how codes and zero points are laid out.

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Of eight neighbouring rows, within their word.


class _Stored(NamedTuple):
    module: str
    leaves: tuple[str, ...]
    bits: int
    group: int


class PackedWeights(WrittenWeights):
    """These are the weights of a GPTQ, AWQ or similar checkpoint, or of a plain one in which no layer is packed."""

    def __init__(self, repository: Repository, model: Model) -> None:
        super().__init__(model.reader, solving_device(model.runtime.device))
        self.packing: Packing = packing_of(repository)
        self.files, self.layout = SafetensorsFiles(repository), model.reader.source.layout
        self.dtype, layout = stated_dtype(repository.config) or "float32", self.layout
        self.target = target_named("compressed-tensors" if self.packing.name == "compressed-tensors" else "autoround")
        self.is_text_only = is_text_form(repository.config, layout.config)
        self._names = {self._as_in_source(name): name for name in self.files.tensors}
        self.absent = self._absent()
        self._stored = {layer.name: self._found(layer) for layer in self.held_layout.layers}
        self._head = None
        if layout.tied and any(name.startswith(f"{HEAD}.") for name in self._names):
            embedding = next(layer for layer in layout.layers if layer.is_input_embedding)
            if repository.config.get("tie_word_embeddings") is False or f"{HEAD}.weight" not in self._names:
                self._head = embedding._replace(name=HEAD)
                self._stored[HEAD] = self._found(self._head)
        packed = ((name, x) for name, x in self._stored.items() if x.bits < 16 and name in layout.by_name)
        self.assignment = {name: Scheme(x.bits, x.group) for name, x in packed}
        read = {f"{x.module}.{leaf}" for x in self._stored.values() for leaf in x.leaves}
        for tensor in self.held_layout.others:
            read.add(name := layout.full_name(tensor.name))
            self._require(name, tensor.shape)
        self.unread = sorted(self._names[name] for name in self._names.keys() - read)
        self.quantized_modules = {name: layout.by_name[name] for name in self.assignment}

    def _as_in_source(self, name: str) -> str:
        """Return the source's name for a tensor.

        In the text-only form of a vision-language model, the decoder's names lack the part that leads to it.
        """
        if self.is_text_only and name.startswith(("model.", f"{HEAD}.")):
            decoder = self.layout.prefix.rpartition(".")[0]
            head = next((layer.name for layer in self.layout.layers if layer.kind == "head"), HEAD)
            return with_prefix(name, {decoder: decoder, "model": decoder, HEAD: head})
        return self.layout.full_name(name)

    def _absent(self) -> set[str]:
        layout, modules = self.layout, {name.rpartition(".")[0] for name in self._names}

        def may_lack(name: str, content: Layer | str) -> bool:
            is_of_text = name.startswith(f"{layout.prefix.rpartition('.')[0]}.") or name.endswith(HEAD)
            return (self.is_text_only and not is_of_text) or not is_run(layout, content)

        layers = (x.name for x in layout.layers if x.name not in modules and may_lack(x.name, x))
        others = ((x.name, layout.full_name(x.name)) for x in layout.others)
        return {*layers, *(name for name, full in others if full not in self._names and may_lack(full, name))}

    def layer(self, layer: Layer) -> Tensor:
        if layer.name in self.absent:
            return super().layer(layer)
        module, leaves, bits, group = self._stored[layer.name]
        parts = {leaf: self._read(f"{module}.{leaf}").to(self.device) for leaf in leaves}
        if bits == 16:
            return parts["weight"].T if layer.transposed else parts["weight"]
        codes, zeros, scales, places = (self._gptq if "qweight" in parts else self._compressed)(parts, layer, bits)
        groups = torch.arange(layer.columns, device=self.device) // group if places is None else places.long()
        if len(groups) != layer.columns or int(groups.min()) < 0 or int(groups.max()) >= scales.shape[1]:
            raise WorkbenchError(f"{module} puts its columns into groups that it has no scales for. Download it again.")
        return (codes.float() - zeros.float().expand_as(scales)[:, groups]).mul_(scales.float()[:, groups])

    def tensor(self, name: str) -> Tensor:
        if name in self.absent:
            return super().tensor(name)
        if self.layout.full_name(name) not in self._names and (placement := placement_of(self.layout)):
            return placement.made(name, self.tensor)
        return self._read(self.layout.full_name(name))

    def own_head(self) -> Tensor | None:
        return self._head and self.layer(self._head)

    def _gptq(self, parts: Mapping[str, Tensor], layer: Layer, bits: int) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Codes [rows, columns], zero points and scales [rows, groups], and each column's group if it is stored."""
        zeros = unpack(parts["qzeros"], bits)
        if self.packing.along_rows:
            codes, zeros = (
                x.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for x in (unpack(parts["qweight"], bits), zeros)
            )
            codes = codes.T
        else:
            codes = unpack(parts["qweight"].T, bits)
        # The kernels wrap around, which is how a zero point of 0 survives the subtraction of 1.
        zeros = (zeros.int() + self.packing.zero_offset) % 2**bits
        return codes[:, : layer.columns], zeros.T, parts["scales"].T, parts.get("g_idx")

    def _compressed(self, parts: Mapping[str, Tensor], layer: Layer, bits: int) -> tuple[Tensor, Tensor, Tensor, Any]:
        scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
        if "weight_packed" not in parts:
            scales = scales.reshape(len(scales) if scales.numel() > 1 else 1, -1).expand(layer.rows, -1)
            zeros = torch.zeros(1, device=self.device) if zeros is None else zeros.reshape(-1, scales.shape[1])
            return parts["weight"], zeros, scales, parts.get("weight_g_idx")
        middle = torch.tensor(1 << (bits - 1), device=self.device)
        zeros = middle if zeros is None else unpack(zeros.T, bits).T[: layer.rows]
        return unpack(parts["weight_packed"], bits)[:, : layer.columns], zeros, scales, parts.get("weight_g_idx")

    def _found(self, layer: Layer) -> _Stored:
        module, rows, columns = layer.name, layer.rows, layer.columns

        def shape(leaf: str) -> tuple[int, ...]:
            name = self._names.get(f"{module}.{leaf}")
            return (self.files.tensors[name].shape or (1,)) if name else ()

        def stored(bits: int, groups: int, *leaves: str) -> _Stored:
            # A last group may be partial, so its size is the least usual one that gives this many.
            sizes = (size for size in (*(2**n for n in range(3, 14)), columns) if -(-columns // size) == groups)
            group = columns // groups if columns % groups == 0 else next(sizes, 0)
            group = next((size for size in self.packing.group_sizes if -(-columns // size) == groups), group)
            if not group or bits not in (2, 3, 4, 8):
                raise WorkbenchError(f"{module} has {groups} groups of {bits} bits, {UNAPPLIED}")
            if self.packing.widths and str(bits) not in map(str, self.packing.widths):
                raise WrongShapeError(
                    f"{module} is stored in {bits} bits, which its config does not name. Write it again."
                )
            return _Stored(module, tuple(filter(shape, leaves)), bits, group)

        if shape("qweight") and self.packing.name != "compressed-tensors":
            groups, bits = (*shape("scales"), 1)[0] or 1, 32 * (0, *shape("qzeros"))[-1] // rows
            words = (columns, rows * bits // 32) if self.packing.along_rows else (-(-columns * bits // 32), rows)
            self._require(f"{module}.scales", (groups, rows))
            self._require(f"{module}.qzeros", (groups, rows * bits // 32), "I32")
            self._require(f"{module}.qweight", words, "I32")
            if self.packing.along_rows and bits != 4:
                raise WorkbenchError(f"{module} has {bits} bits in AWQ's packing, {UNAPPLIED}")
            return stored(bits, groups, "qweight", "qzeros", "scales", "g_idx")
        companions = [
            "weight_scale",
            "weight_g_idx",
            "weight_shape",
            *([] if self.packing.symmetric else ["weight_zero_point"]),
        ]
        if shape("weight_packed") and self.packing.name == "compressed-tensors":
            groups, bits = (1, *shape("weight_scale"))[-1] or 1, 32 * shape("weight_packed")[-1] // columns
            self._require(f"{module}.weight_scale", (rows, groups))
            self._require(f"{module}.weight_packed", (rows, columns * bits // 32), "I32")
            if shape("weight_zero_point"):
                self._require(f"{module}.weight_zero_point", (-(-rows * bits // 32), groups), "I32")
            return stored(bits, groups, "weight_packed", *companions)
        if (scales := shape("weight_scale")) and self.packing.name == "compressed-tensors":
            self._require(f"{module}.weight", (rows, columns), "I8", "F8_E4M3")
            if scales != (1,):
                self._require(f"{module}.weight_scale", (rows, scales[-1]))
            return stored(8, scales[-1], "weight", *companions)
        self._require(f"{module}.weight", (columns, rows) if layer.transposed else (rows, columns), *FLOATS)
        return _Stored(module, ("weight",), 16, columns)

    def _require(self, name: str, shape: tuple[int, ...], *dtypes: str) -> None:
        found = self.files.tensors.get(self._names.get(name, ""))
        if found is None or found.shape != shape or (dtypes and found.dtype not in dtypes):
            raise WorkbenchError(f"It has no {name} of shape {list(shape)} in a type that we decode.")

    def _read(self, name: str) -> Tensor:
        return self.stored(self._names[name])


def written_weights(place: Path, model: Model, written_as: Layout | None = None) -> WrittenWeights:
    """Decode a checkpoint in one of our formats. `written_as` is the layout from which we have just written it."""
    if model_file(place) is None:
        return CheckpointWeights(place, model)
    from workbench.targets.gguf.weights import GgufWeights  # It imports the gguf package.

    return GgufWeights(place, model.reader, model.origin, written_as, solving_device(model.runtime.device))
