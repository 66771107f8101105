"""MLX checkpoints, written with torch alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.checkpoint.recognise import is_mxfp4, is_tower
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets import vllm
from workbench.targets.codec import TensorCodec
from workbench.targets.config_format import ConfigFormat, schemes_by_key
from workbench.targets.container import Safetensors, Scatter, TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Resolution
from workbench.targets.loading import Snippet, UsageSnippets, checked_in
from workbench.targets.mlx import config as maps
from workbench.targets.mlx.families import FAMILIES, OTHERWISE, family_of, mlx_name, our_name, tower_name
from workbench.targets.mlx.settings import departures, ignored_window, readable_config, takes_images, why_misread
from workbench.targets.rules import SchemeRules
from workbench.targets.target import Target

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Grid, Quantized

# mlx-lm reads only `model*.safetensors`. mlx-vlm finds this file through the index, and mlx-optiq by its name.
VISION_FILE = "optiq/optiq_vision.safetensors"
# mlx-lm and mlx-vlm refuse tensors that they do not build, such as `mtp.*`. Neither looks here.
UNUSED_FILE = "unused/unused.safetensors"
_HEAD = "language_model.lm_head"

MXFP4 = Scheme(4, 32, "mx_fp")
# What MLX runs besides the schemes that we write.
_ALSO_RUNS = (Scheme(8, 32, "mx_fp"), Scheme(4, 16, "nv_fp"))


class MlxRules(SchemeRules):
    name = maps.NAME
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128)
    fuses = False
    default_bits = (3, 4, 5, 6, 8, 16)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        return [maps.affine(bits, size) for size in group_sizes if size in self.group_sizes]

    def holds(self, scheme: Scheme) -> bool:
        return scheme == MXFP4 or super().holds(scheme)

    def offered(self, layers: Sequence[Layer], schemes: list[Scheme], layout: Layout) -> list[Scheme]:
        """Experts that come in MXFP4 may stay so, which loses nothing and is smaller than affine 4 bits."""
        if not (layers[0].kind == "expert" and is_mxfp4(layout.config) and any(own.bits == 4 for own in schemes)):
            return schemes
        return sorted([*schemes, MXFP4], key=attrgetter("bits"))

    def decisions(self, layout: Layout, fuse: bool = True) -> dict[str, list[Layer]]:
        groups = super().decisions(layout, fuse)
        if not family_of(layout.model_type).interleaved:
            return groups
        joined: dict[str, list[Layer]] = {}
        for name, layers in groups.items():
            key = f"{layers[0].container}.*.gate_up_proj" if _is_half(layers[0], layout) else name
            joined.setdefault(key, []).extend(layers)
        return joined

    def searches(self, layer: Layer) -> bool:
        return layer.in_decoder or layer.kind in ("embedding", "head")

    def why_model_unsupported(self, layout: Layout) -> str | None:
        if layout.model_type in FAMILIES:
            placement = placement_of(layout)
            if placement is None or layout.prefix in (family_of(layout.model_type).blocks or [placement.prefix]):
                return why_misread(layout)
            return (
                f"mlx-lm would miss blocks under {layout.prefix}, where {layout.model_type} has {placement.prefix}. "
                "Load the model in transformers and save it again, or use another target."
            )
        if cause := OTHERWISE.get(layout.model_type):
            return f"mlx-lm does not run {layout.model_type} as transformers does: {cause}. Use another target."
        return (
            f"MLX's names for the model_type {layout.model_type!r} are not known, and wrong names load without an "
            "error. docs/models.md lists the known types. Use another target."
        )

    def why_model_wrong(self, layout: Layout) -> str | None:
        return why_misread(layout) if layout.model_type in FAMILIES else None

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if layer.kind in ("tower", "extra"):
            return "mlx-lm builds only the text decoder"
        if layer.role == "kv_b":
            return "mlx-lm splits kv_b_proj when loading, and would round it a second time"
        return None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if layer.kind == "router" and not family_of(layout.model_type).packs_router:
            return "mlx-lm cannot quantize this router"
        if layer.columns % scheme.group(layer.columns):
            return f"width {layer.columns} is no multiple of the group size {scheme.group_size}"
        return vllm.why_not_splittable(layer, scheme, tensor_parallel)

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        if layout is None:
            return []
        notes = ["mlx-lm loads mage_vl only with mlx-optiq installed."] * (layout.model_type == "mage_vl")
        if window := ignored_window(layout):
            notes.append(
                f"mlx-lm has no sliding window for {layout.model_type}, so an MLX checkpoint declares a context of "
                f"{window:,} tokens, within which it is right."
            )
        return notes + [f"MLX {words}. Our KL does not count that." for words in departures(layout)]

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.decoding import torch_dtype
        from workbench.schemes.floats import Mxfp4Grid
        from workbench.schemes.grids import AffineGrid

        return Mxfp4Grid(scheme) if scheme == MXFP4 else AffineGrid(scheme, torch_dtype(layout.dtype))


class MlxConfig(ConfigFormat):
    def recognises(self, data: Mapping[str, Any]) -> bool:
        return maps.section_of(data) is not None

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        return maps.read(data, origin)

    def completed(self, layer_map: LayerMap, tensors: Mapping[str, TensorInfo]) -> LayerMap:
        """An unlisted module is quantized if it has scales."""
        weights = (name for name, tensor in tensors.items() if name.endswith(".weight") and len(tensor.shape) > 1)
        modules = (name.removesuffix(".weight") for name in weights)
        found = {module: layer_map.default if f"{module}.scales" in tensors else FULL for module in modules}
        return replace(layer_map, entries=found | dict(layer_map.entries))

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        return maps.resolve(layer_map, layout)

    def export(self, layer_map: LayerMap) -> dict[str, Any]:
        return maps.export(layer_map)

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        config = readable_config(layout) | self.export(LayerMap.explicit(layout, assignment))
        for table in (layer for layer in layout.layers if layer.name in assignment and _is_copied(layer, layout)):
            config["quantization"][_HEAD] = config["quantization"][mlx_name(layout.model_type, table.name)]
        count = sum(is_tower(tensor.name) for tensor in layout.others) + sum(x.kind == "tower" for x in layout.layers)
        if count:
            config["optiq_vision"] = {"sidecar": VISION_FILE, "dtype": "bfloat16", "n_tensors": count}
        return {"config.json": config}

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        def runs(scheme: Scheme) -> bool:
            return scheme in _ALSO_RUNS or self.rules.holds(scheme._replace(bits=max(scheme.bits, 2)))

        used = schemes_by_key(layer_map)
        unheld = {key: f"MLX has no {scheme.label}" for key, scheme in used.items() if not runs(scheme)}
        findings = findings_by("error", unheld, "Use affine 2 to 6 or 8 bits, in groups of 32, 64 or 128.")
        sixteen = dict.fromkeys(layer_map.context.written_as_16_bits, "MLX raises on 16 bits")
        findings += findings_by("error", sixteen, "Write `false` for the entry: `workbench export` does.")
        if layer_map.matching == OWN_MATCHING:
            return findings
        unrenamed = (key for key in used if key.startswith("model.language_model.") or re.search(r"\.experts\.\d", key))
        skipped = dict.fromkeys(unrenamed, "MLX has no module of this name, and skips the key")
        remedy = "Use the names that MLX has after loading, such as `language_model.model.` and `switch_mlp`."
        return findings + findings_by("error", skipped, remedy)


class MlxCodec(TensorCodec):
    container = Safetensors(always_indexed=True)  # mlx_lm.server lists no checkpoint without an index.
    unindexed = (UNUSED_FILE,)

    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        if scheme.quantized:
            return self.quantized_specs(layer, scheme, layout)
        shape = (layer.rows, layer.columns)
        if layer.kind == "tower" or (layer.kind == "extra" and not _is_built(layer, layout)):
            return [self._aside(TensorInfo(f"{layer.name}.weight", layout.dtype, shape), layout)]
        return _scattered([self._spec(layer, "weight", layout.dtype, shape, layout)], layer, layout)

    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        groups = (layer.rows, layer.columns // scheme.group_size)
        dtypes = {"scales": "U8"} if scheme == MXFP4 else dict.fromkeys(("scales", "biases"), layout.dtype)
        scales = {leaf: self._spec(layer, leaf, dtype, groups, layout) for leaf, dtype in dtypes.items()}
        copies = (spec._replace(name=f"{_HEAD}.{leaf}", file=VISION_FILE) for leaf, spec in scales.items())
        packed = self._spec(layer, "weight", "U32", (layer.rows, layer.columns * scheme.bits // 32), layout)
        return _scattered([packed, *scales.values(), *(copies if _is_copied(layer, layout) else ())], layer, layout)

    def _spec(self, layer: Layer, leaf: str, dtype: str, shape: tuple[int, ...], layout: Layout) -> TensorSpec:
        spec = TensorSpec(f"{mlx_name(layout.model_type, layer.name)}.{leaf}", dtype, shape)
        if layer.container is None:
            return spec
        return spec._replace(slot=layer.expert or 0, slots=(layout.fused[layer.container][-1].expert or 0) + 1)

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        name = layout.full_name(tensor.name)
        if is_tower(name) or layout.is_extra(name):
            return self._aside(tensor, layout)
        module = name.removesuffix(".bias")
        if (layer := layout.by_name.get(module)) and layer.container:
            return self._spec(layer, "bias", tensor.dtype, tensor.shape, layout)
        return TensorSpec(mlx_name(layout.model_type, name), tensor.dtype, _stored_shape(tensor, layout))

    def _aside(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        name, dtype, shape = tensor[:3]
        if not is_tower(name):
            return TensorSpec(name, dtype, shape, file=UNUSED_FILE)
        dtype = "BF16" if dtype in ("F16", "F32") else dtype
        return TensorSpec(tower_name(layout.model_type, name), dtype, _stored_shape(tensor, layout), file=VISION_FILE)

    def read_other(self, name: str, rows: range | None, reader: Reader, layout: Layout) -> Tensor:
        import torch

        if halves := _bias_halves(name, layout):
            return torch.cat([reader.plain(half) for half in halves])[halves.index(name) :: 2]
        values = reader.plain(name, rows)
        if _is_shifted(name, layout):
            return values.float() + 1
        return values.movedim(1, -1) if _is_turned(name, values.ndim, layout) else values

    def decode_other(self, name: str, read: Callable[[str], Tensor], layout: Layout) -> Tensor:
        import torch

        if halves := _bias_halves(name, layout):
            return torch.stack([read(half) for half in halves], 1).view(2, -1)[halves.index(name)]
        values = read(name)
        if _is_shifted(name, layout):
            return values.float() - 1
        return values.movedim(-1, 1) if _is_turned(name, values.ndim, layout) else values

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        import torch

        from workbench.checkpoint.decoding import torch_dtype
        from workbench.schemes.floats import Mxfp4Grid
        from workbench.schemes.grids import pack

        packed = pack(quantized.codes, quantized.grid.scheme.bits).cpu().view(torch.uint32)
        if isinstance(quantized.grid, Mxfp4Grid):
            scales = [quantized.grid.block_scale_codes(quantized.scales)]
        else:
            scales = [part[..., 0].to(torch_dtype(layout.dtype)) for part in quantized.scales if part is not None]
        if _is_half(layer, layout):
            return [tensor[rows.start :: 2] for rows in _turns(layer) for tensor in (packed, *scales)]
        return [packed, *scales * (1 + _is_copied(layer, layout))]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        from workbench.checkpoint.decoding import scale_values
        from workbench.schemes.floats import Mxfp4Grid
        from workbench.schemes.grids import unpack

        codes = unpack(tensors[0], scheme.bits).unflatten(1, (-1, scheme.group_size))
        if scheme == MXFP4:
            return (Mxfp4Grid(scheme).levels(codes) * scale_values(tensors[1])[..., None]).flatten(1)
        scales, biases = (part.float()[..., None] for part in tensors[1:3])
        return biases.addcmul(codes.float(), scales).flatten(1)

    def encode_plain(self, stored: Tensor, layer: Layer, layout: Layout) -> Tensor:
        return stored.T if layer.transposed else stored

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        if layout.model_type not in FAMILIES or not (window := ignored_window(layout)):
            return []
        problem = f"it declares a context past the sliding window of {window:,} tokens, which mlx-lm ignores."
        return [Finding("error", "config.json", problem, f"Set max_position_embeddings to {window}.")]

    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        model_type = str(config.get("model_type"))
        configured = self.config.completed(self.config.read(config, "config.json"), tensors)
        plain: list[TensorInfo] = []
        schemes: dict[str, Scheme] = {}
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            if leaf in ("scales", "biases"):
                continue
            if leaf != "weight" or len(tensor.shape) < 2:
                plain.append(tensor._replace(name=our_name(model_type, name)))
                continue
            *stack, rows, columns = tensor.shape
            scheme = FULL
            if tensor.dtype == "U32":
                scales, said = tensors.get(f"{module}.scales"), configured.entries[module]
                if not (scales and scales.shape and scales.nbytes):
                    raise WorkbenchError(f"{module} lacks valid scales. Write it again.")
                # Shapes fix only the product of width and group size, so the config has to give one of them.
                group = said.group_size if said.quantized else configured.default.group_size
                words, columns = columns, scales.shape[-1] * group
                scheme = maps.affine(max(1, 32 * words // columns), group)
                if scales.dtype == "U8":
                    scheme = Scheme(scheme.bits, group, "nv_fp" if group == 16 else "mx_fp")
            ours = our_name(model_type, module)
            members, shape = [ours], (*stack, rows, columns)
            if len(stack) == 1 and (stacked := family_of(model_type).experts) in ours:
                members, shape = [ours.replace(stacked, f".experts.{e}.") for e in range(stack[0])], shape[1:]
            elif model_type == "gpt2" and ".h." in ours:
                shape = shape[::-1]
            plain += [TensorInfo(f"{member}.weight", "BF16", shape) for member in members]
            schemes |= dict.fromkeys(members, scheme)
        return plain, schemes


_HALVES = ("gate_proj", "up_proj")


def _is_half(layer: Layer, layout: Layout) -> bool:
    return layer.role in ("expert_gate", "expert_up") and family_of(layout.model_type).interleaved


def _turns(half: Layer) -> list[range]:
    """Return those of its rows that belong to the real gate, and those of the real up."""
    return [range(((half.stack_row or 0) + turn) % 2, half.rows, 2) for turn in (0, 1)]


def _scattered(specs: list[TensorSpec], layer: Layer, layout: Layout) -> list[TensorSpec]:
    """Give a half's specs once for the gate and once for the up."""
    if not _is_half(layer, layout):
        return specs
    found = []
    for projection, rows in zip(_HALVES, _turns(layer), strict=True):
        first = (layer.expert or 0) * layer.rows + ((layer.stack_row or 0) + rows.start) // 2
        for spec in specs:
            module, _, leaf = spec.name.rsplit(".", 2)
            scatter = Scatter(rows, range(first, first + len(rows)), spec.whole_shape, first == 0)
            found.append(
                TensorSpec(f"{module}.{projection}.{leaf}", spec.dtype, (len(rows), spec.shape[1]), scatter=scatter)
            )
    return found


def _bias_halves(name: str, layout: Layout) -> list[str]:
    """Return the names of the biases of both halves, if this is one of them."""
    layer = layout.by_name.get(name.removesuffix(".bias"))
    return [f"{name.rsplit('.', 2)[0]}.{half}.bias" for half in _HALVES] if layer and _is_half(layer, layout) else []


def _is_shifted(name: str, layout: Layout) -> bool:
    return name.endswith(family_of(layout.model_type).shifted_norms) and not layout.is_extra(name)


def _is_turned(name: str, axes: int, layout: Layout) -> bool:
    """Whether this is a convolution that we store with its channels last. MLX turns the others as it loads them."""
    endings = ("patch_embed.proj.weight", "patch_conv.weight", *family_of(layout.model_type).turned)
    return axes > 2 and name.endswith(endings) and not layout.is_extra(name)


def _stored_shape(tensor: TensorInfo, layout: Layout) -> tuple[int, ...]:
    shape = tensor.shape
    return (shape[0], *shape[2:], shape[1]) if _is_turned(tensor.name, len(shape), layout) else shape


def _is_copied(layer: Layer, layout: Layout) -> bool:
    """Whether mlx-vlm makes its head of this layer's packed weight. mlx-lm must not see that head's scales."""
    is_tied = layer.is_input_embedding and layout.tied
    return is_tied and family_of(layout.model_type).copies_head and any(x.kind == "tower" for x in layout.layers)


def _is_built(layer: Layer, layout: Layout) -> bool:
    """Whether a Linear outside the blocks is part of the text decoder, as Gemma 4's per-layer projection is."""
    placement = placement_of(layout)
    return bool(placement and placement.module(layer) and placement.loader.is_of_decoder(layer.tensor))


_TEXT = """from mlx_lm import generate, load

model, tokenizer = load({python})
print(generate(model, tokenizer, prompt="Hello"))"""
_SNIPPETS = {
    "mlx-lm": Snippet("With MLX, after `pip install mlx-lm`:", "python", _TEXT),
    "mlx-vlm": Snippet(
        "With images, after `pip install mlx-vlm`:",
        "bash",
        'python -m mlx_vlm generate --model {shell} --image photo.jpg --prompt "Describe this image."',
    ),
}


def _usage(layout: Layout | None) -> UsageSnippets:
    sees = layout is not None and takes_images(layout)
    runtimes = family_of(layout.model_type).runtimes if layout and sees else ("mlx-lm",)
    snippets, names = tuple(_SNIPPETS[name] for name in runtimes), " and ".join(runtimes)
    return UsageSnippets("mlx", ("mlx",), snippets, None, names, checked_in(" or ".join(runtimes)), sees, _usage)


MLX = Target.of(MlxRules(), MlxConfig, MlxCodec, _usage(None))
