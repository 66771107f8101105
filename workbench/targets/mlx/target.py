"""MLX checkpoints, written with torch alone."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets import vllm
from workbench.targets.codec import TensorCodec
from workbench.targets.config_format import ConfigFormat, plain_config, schemes_by_key
from workbench.targets.container import TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Resolution
from workbench.targets.loading import Snippet, UsageSnippets, checked_in
from workbench.targets.mlx import config as maps
from workbench.targets.mlx.config import (
    RENAMES,
    UNUSED_FILE,
    VISION_FILE,
    is_channel_first,
    mlx_name,
    our_name,
    readable_config,
    sidecar_name,
    stacked_experts,
)
from workbench.targets.rules import SchemeRules
from workbench.targets.target import Target

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Grid, Quantized


# The settings of a config that mlx-lm (0.32) passes over in silence, so that it would run another model.
#
# They were found by changing each setting of a tiny model of every known type, and comparing the two runtimes' logits.

# mlx-lm has one activation for each type. The approximations of GELU differ by less than 16-bit rounding.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_ACTIVATIONS = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gptj", "phi", "starcoder2"), _GELUS),
    "nemotron": ("relu2",),
}
_UNSCALED_ROPE = (
    *("cohere", "ernie4_5", "gemma", "gemma2", "glm4", "glm4_moe", "helium", "mixtral", "muse_glimmer_text", "phi"),
    *("qwen2_moe", "qwen3_moe", "stablelm", "starcoder2"),
)
# Dynamic scaling changes nothing within the declared context, and text has the same position on each axis of mrope.
_PLAIN_ROPES = ("default", "dynamic", "mrope")
# The one value that mlx-lm computes with. A setting that is null or absent has it too.
_FIXED: dict[str, dict[str, Any]] = {
    **{name: {"rope_interleave": True} for name in ("deepseek_v3", "glm4_moe_lite")},
    **{name: {"layer_norm_epsilon": 1e-5} for name in ("mamba", "falcon_mamba")},
    "gemma3_text": {"final_logit_softcapping": None, "use_bidirectional_attention": False},
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    "olmoe": {"clip_qkv": None},
    "qwen2_moe": {"norm_topk_prob": False},
}
# In mlx-lm these slide only where the file itself lists `layer_types`, and fail unless one block has full attention.
_SLIDING_IF_LISTED = ("mistral", "ministral", "ministral3", "smollm3")
_NOT_SLIDING = (
    *("gemma2", "mixtral", "phi3", "starcoder2", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
)
_RUN_AS_LLAMA = ("llava", "mistral3")


def why_misread(layout: Layout) -> str | None:
    if (setting := next(_unread(layout), None)) is None:
        return None
    return (
        f"mlx-lm would load {layout.name} and compute something else, since for {layout.model_type} it ignores "
        f"{setting}. Use another target, such as gguf."
    )


def ignored_window(layout: Layout) -> int | None:
    """Return the sliding window, if mlx-lm attends past it within the context that the config declares."""
    window, kinds = layout.count("sliding_window"), layout.setting("layer_types") or ()
    text = layout.config.get("text_config") or layout.config
    unlisted = layout.decoder_type in _SLIDING_IF_LISTED and "full_attention" not in (text.get("layer_types") or ())
    if not (window and "sliding_attention" in kinds and (unlisted or layout.decoder_type in _NOT_SLIDING)):
        return None
    return window if window < layout.count("max_position_embeddings", default=window + 1) else None


def with_right_context(config: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Declare only the context in which mlx-lm computes what the source does."""
    if not (window := ignored_window(layout)):
        return dict(config)
    if isinstance(text := config.get("text_config"), dict):
        config = {**config, "text_config": with_right_context(text, layout)}
    return {**config, "max_position_embeddings": window}


def _unread(layout: Layout) -> Iterator[str]:
    kind = layout.decoder_type
    if layout.model_type in _RUN_AS_LLAMA and kind not in ("llama", "mistral", "ministral", "ministral3"):
        yield f"that the text decoder is {kind}"
    activation = next(filter(None, map(layout.setting, ("hidden_activation", "hidden_act", "activation_function"))), "")
    if activation and activation not in _ACTIVATIONS.get(kind, ("silu", "swish")):
        yield f"the activation {activation}"
    for key, fixed in _FIXED.get(kind, {}).items():
        if layout.setting(key) not in (None, fixed):
            yield f"{key} = {layout.setting(key)}"
    ropes = _ropes(layout)
    if kind == "olmo3" and len({rope.get("rope_theta") for rope in ropes}) > 1:
        yield "the second rope_theta"
    for rope in ropes:
        scaling = rope.get("rope_type") or rope.get("type") or "default"
        if scaling not in _PLAIN_ROPES and kind in _UNSCALED_ROPE:
            yield f"{scaling} in rope_scaling"
        if scaling == "yarn" and not _is_usual_yarn(rope):
            yield "attention_factor and truncate in rope_scaling"
        if scaling == "longrope" and ignored_window(layout):  # It scales by the declared context, which has to stay.
            yield "the sliding window"


def _ropes(layout: Layout) -> list[Mapping[str, Any]]:
    """Return the rotary settings: one set, or one for each kind of attention."""
    rope = layout.setting("rope_parameters") or layout.setting("rope_scaling")
    if not isinstance(rope, Mapping):
        return []
    return [own for own in rope.values() if isinstance(own, Mapping)] or [rope]


def _is_usual_yarn(rope: Mapping[str, Any]) -> bool:
    """Whether the settings are those that mlx-lm derives from the factor."""
    growth = 0.1 * math.log(max(rope.get("factor") or 1, 1))
    derived = (1 + growth * (rope.get("mscale") or 1)) / (1 + growth * (rope.get("mscale_all_dim") or 0))
    return rope.get("truncate", True) and math.isclose(rope.get("attention_factor") or derived, derived, rel_tol=1e-3)


# What MLX runs besides the schemes that we write.
_ALSO_RUNS = (Scheme(4, 32, "mx_fp"), Scheme(8, 32, "mx_fp"), Scheme(4, 16, "nv_fp"))
_FIXED_ROUTERS = ("deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite")


class MlxRules(SchemeRules):
    name = maps.NAME
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128)
    fuses = False
    default_bits = (3, 4, 5, 6, 8, 16)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        return [maps.affine(bits, size) for size in group_sizes if size in self.group_sizes]

    def searches(self, layer: Layer) -> bool:
        return layer.in_decoder or layer.kind in ("embedding", "head")

    def why_model_unsupported(self, layout: Layout) -> str | None:
        if layout.model_type in RENAMES:
            placement = placement_of(layout)
            if placement is None or placement.prefix == layout.prefix:
                return why_misread(layout)
            return (
                f"mlx-lm would miss blocks under {layout.prefix}, where {layout.model_type} has {placement.prefix}. "
                "Load the model in transformers and save it again, or use another target."
            )
        return (
            f"MLX's names for the model_type {layout.model_type!r} are not known, and wrong names load without an "
            "error. docs/models.md lists the known types. Use another target."
        )

    def why_model_wrong(self, layout: Layout) -> str | None:
        return why_misread(layout) if layout.model_type in RENAMES else None

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if layer.kind in ("tower", "extra"):
            return "mlx-lm builds only the text decoder"
        if layer.role == "kv_b":
            return "mlx-lm splits kv_b_proj when loading, and would round it a second time"
        return None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if layer.kind == "router" and layout.model_type in _FIXED_ROUTERS:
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
        return notes

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.decoding import torch_dtype
        from workbench.schemes.grids import AffineGrid

        return AffineGrid(scheme, torch_dtype(layout.dtype))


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
        config = with_right_context(readable_config(plain_config(layout), layout.tied), layout)
        config |= self.export(LayerMap.explicit(layout, assignment))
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
    unindexed = (UNUSED_FILE,)

    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        if scheme.quantized:
            return self.quantized_specs(layer, scheme, layout)
        shape = (layer.rows, layer.columns)
        if layer.kind == "tower" or (layer.kind == "extra" and not _is_built(layer, layout)):
            return [self._aside(TensorInfo(f"{layer.name}.weight", layout.dtype, shape))]
        return [self._spec(layer, "weight", layout.dtype, layer.columns, layout)]

    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        groups = layer.columns // scheme.group_size
        return [
            self._spec(layer, "weight", "U32", layer.columns * scheme.bits // 32, layout),
            self._spec(layer, "scales", layout.dtype, groups, layout),
            self._spec(layer, "biases", layout.dtype, groups, layout),
        ]

    def _spec(self, layer: Layer, leaf: str, dtype: str, width: int, layout: Layout) -> TensorSpec:
        spec = TensorSpec(f"{mlx_name(layout.model_type, layer.name)}.{leaf}", dtype, (layer.rows, width))
        if layer.container is None:
            return spec
        return spec._replace(slot=layer.expert or 0, slots=(layout.fused[layer.container][-1].expert or 0) + 1)

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        name = layout.full_name(tensor.name)
        if is_tower(name) or layout.is_extra(name):
            return self._aside(tensor)
        return TensorSpec(mlx_name(layout.model_type, name), tensor.dtype, tensor.shape)

    def _aside(self, tensor: TensorInfo) -> TensorSpec:
        name, dtype, shape = tensor[:3]
        if not is_tower(name):
            return TensorSpec(name, dtype, shape, file=UNUSED_FILE)
        if is_channel_first(name, shape):
            shape = (shape[0], *shape[2:], shape[1])
        dtype = "BF16" if dtype in ("F16", "F32") else dtype
        return TensorSpec(sidecar_name(name), dtype, shape, file=VISION_FILE)

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        import torch

        from workbench.checkpoint.decoding import torch_dtype
        from workbench.schemes.grids import pack

        packed = pack(quantized.codes, quantized.grid.scheme.bits).cpu().view(torch.uint32)
        return [packed, *(part[..., 0].to(torch_dtype(layout.dtype)) for part in quantized.scales if part is not None)]

    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        from workbench.schemes.grids import unpack

        packed, scales, biases = tensors
        codes = unpack(packed, scheme.bits).float().unflatten(1, (-1, scheme.group_size))
        return biases.float()[..., None].addcmul(codes, scales.float()[..., None]).flatten(1)

    def encode_plain(self, stored: Tensor, layer: Layer, layout: Layout) -> Tensor:
        return stored.T if layer.transposed else stored

    def encode_other(self, stored: Tensor, name: str) -> Tensor:
        return stored.movedim(1, -1) if is_tower(name) and is_channel_first(name, stored.shape) else stored

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        if layout.model_type not in RENAMES or not (window := ignored_window(layout)):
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
            ours = our_name(model_type, module)
            members, shape = [ours], (*stack, rows, columns)
            if len(stack) == 1 and (stacked := stacked_experts(model_type)) in ours:
                members, shape = [ours.replace(stacked, f".experts.{e}.") for e in range(stack[0])], shape[1:]
            elif model_type == "gpt2" and ".h." in ours:
                shape = shape[::-1]
            plain += [TensorInfo(f"{member}.weight", "BF16", shape) for member in members]
            schemes |= dict.fromkeys(members, scheme)
        return plain, schemes


def _is_built(layer: Layer, layout: Layout) -> bool:
    """Whether a Linear outside the blocks is part of the text decoder, as Gemma 4's per-layer projection is."""
    placement = placement_of(layout)
    return bool(placement and placement.module(layer) and placement.loader.is_of_decoder(layer.tensor))


_SNIPPET = """from mlx_lm import generate, load

model, tokenizer = load({python})
print(generate(model, tokenizer, prompt="Hello"))"""
MLX = Target.of(
    MlxRules(),
    MlxConfig,
    MlxCodec,
    UsageSnippets(
        "mlx",
        ("mlx",),
        (Snippet("With MLX, after `pip install mlx-lm`:", "python", _SNIPPET),),
        runtimes="mlx-lm",
        checked=checked_in("mlx-lm"),
        sees=False,
    ),
)
