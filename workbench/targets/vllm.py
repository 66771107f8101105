"""vLLM's demands on a per-layer map, from its source (0.33) and from tests/rehearsal: no GPU kernel was run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from workbench.checkpoint.encodings import is_mimo_v2
from workbench.checkpoint.families import FUSED
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import fused_modules, kind_of, role_of
from workbench.errors import Wording, WorkbenchError
from workbench.schemes.scheme import FP8, FP8_STATIC, NVFP4, NVFP4_A4, Scheme
from workbench.targets.findings import Finding, findings_by
from workbench.targets.loading import FP8_KERNELS, HUMMING_FIRST
from workbench.util.names import natural_key


def splits_columns(layer: Layer) -> bool:
    return layer.role.rpartition("_")[2] in ("o", "down") or layer.role in ("wo_b", "o_b_proj")


def why_model_unsupported(target: str, layout: Layout) -> str | None:
    """Return the reason for the formats whose loaders look for plain Linears.

    They leave these others random, without an error.
    """
    for layer in layout.layers:
        if layer.transposed or (layer.stack_row is not None and layer.tensor.endswith("input_linear.weight")):
            kind = "Conv1D layers" if layer.transposed else "experts"
            return f"The loaders of {target} cannot read the {kind} of {layout.model_type}. Use autoround or mlx."
    return None


def why_not_runnable(layer: Layer, scheme: Scheme) -> str | None:
    """What any format asks of a layer's kind and shape."""
    multiple = 32 if scheme.data_type == "int" else 16
    if layer.kind == "router" or layer.role == "token_table":
        return f"the loaders keep every {layer.kind} at 16 bits"
    if layer.rows % multiple or layer.columns % multiple:
        return f"the shape {layer.rows} x {layer.columns} is not in multiples of {multiple}"
    if layer.columns % scheme.group(layer.columns):
        return f"width {layer.columns} is no multiple of the group size {scheme.group_size}"
    return None


def why_not_absorbed(name: str, static_inputs: bool) -> str | None:
    """Latent attention decodes with a copy of kv_b_proj, which vLLM gets by passing an identity through the layer."""
    if static_inputs and role_of(name) == "kv_b":
        return "vLLM copies kv_b_proj by multiplying it with ones, which a stored input scale would round"
    return None


def stored_group(columns: int, scales: TensorInfo | None, module: str) -> int:
    """The group size that the shape of a layer's `weight_scale` shows."""
    if scales is None or not scales.nbytes:
        raise WorkbenchError(f"{module} lacks a valid weight_scale. Write it again.")
    groups = max(scales.shape[1:], default=1)
    return -1 if groups == 1 else -(-columns // groups)


def why_not_splittable(layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
    """Why the layer cannot be cut across GPUs under this scheme."""
    if tensor_parallel == 1 or not layer.in_decoder or layer.role in ("q_a", "kv_a"):  # Those are replicated.
        return None
    gpus = f"on {tensor_parallel} GPUs"
    if splits_columns(layer):
        whole_words = 16 if scheme.bits % 4 == 0 else 32
        group = whole_words if scheme.group_size == -1 else scheme.group_size
        if layer.columns % (tensor_parallel * group):
            return f"width {layer.columns} {gpus} leaves shares that are no multiple of {group}"
    elif layer.rows * scheme.bits % (32 * tensor_parallel):
        return f"{layer.rows} rows {gpus} leave shares that do not fill whole words"
    return None


def with_partners(names: Iterable[str]) -> set[str]:
    """The names, and their partners in the two usual fused modules: one name cannot reveal the others."""
    found = set()
    for name in names:
        parent, _, leaf = name.rpartition(".")
        members = next((members for _, members in FUSED[:2] if leaf in members), (leaf,))
        found |= {f"{parent}.{member}" for member in members}
    return found


def split_modules(schemes: Mapping[str, Scheme]) -> dict[str, set[Scheme]]:
    """Fused modules whose members disagree."""
    found: dict[str, set[Scheme]] = {}
    for name, module in fused_modules(schemes).items():
        found.setdefault(module, set()).add(schemes[name])
    return {module: found[module] for module in sorted(found, key=natural_key) if len(found[module]) > 1}


def fused_findings(schemes: Mapping[str, Scheme]) -> list[Finding]:
    reasons = {
        module: f"vLLM needs one scheme here, and the members have {' and '.join(s.label for s in sorted(found))}"
        for module, found in split_modules(schemes).items()
        if not module.endswith(".indexer.wk_weights_proj")  # Its members are decoded to 16 bits as they are loaded.
    }
    return findings_by("error", reasons, "Give them one scheme: `workbench export --repair` widens them.")


# The names under which vLLM looks a model's modules up in a config, where they are not the checkpoint's.

# Parts of names that it spells in its own way, without translating a config's keys.
_RESPELLED = {
    **dict.fromkeys(("mixtral", "phimoe"), (".mlp.", ".block_sparse_moe.")),
    "minimax_m2": (".block_sparse_moe.", ".mlp."),
    "granitemoehybrid": (".mamba.", ".mixer."),
    "falcon_h1": (".self_attn.", "."),
}
# Where that also matters to modelopt, whose keys are otherwise the checkpoint's names alone.
RESPELLED_IN_MODELOPT = ("minimax_m2", "granitemoehybrid", "falcon_h1")
# Families for which it does not know the members of a fused module, and asks only for the module.
_ASK_FOR_FUSED = ("stablelm",)
# By where a checkpoint has its blocks: beginnings that it changes, in names and in some of a config's keys.
_MOVED = {
    "model.language_model.layers": {
        "model.language_model.": "language_model.model.",
        "lm_head": "language_model.lm_head",
    },
    "layers": {"layers.": "model.layers."},
}


class Module(NamedTuple):
    """One of vLLM's Linears or expert containers."""

    name: str
    members: tuple[str, ...]  # What it asks for if no key has that name. For experts, those of expert 0.
    layers: list[Layer]


def moved(key: str, layout: Layout) -> str:
    """A name or key with its beginning as vLLM has it."""
    changes = {"backbone.": "model."} if layout.model_type == "nemotron_h" else _MOVED.get(layout.prefix, {})
    return next((new + key.removeprefix(old) for old, new in changes.items() if key.startswith(old)), key)


def respelled(name: str, layout: Layout) -> str:
    if layout.model_type == "falcon_h1" and ".mamba." in name:  # Numbered on from the attention layers.
        return f"model.{layout.blocks + int(name.split('.')[2])}.mixer.{name.rpartition('.')[2]}"
    if layout.model_type == "stablelm" and name == "lm_head":
        return ".lm_head"
    old, new = _RESPELLED.get(layout.decoder_type, ("", ""))
    return name.replace(old, new)


def unlisted(layout: Layout) -> list[str]:
    """Linears in vLLM that are none of our layers, since transformers holds them in a module of another kind."""
    matrices = (layout.full_name(tensor.name) for tensor in layout.others if len(tensor.shape) == 2)
    inside = (name for name in matrices if name.startswith(f"{layout.prefix}.") and name.endswith(".weight"))
    return [module for name in inside if kind_of(module := name.removesuffix(".weight"), True) == "linear"]


def vllm_aliases(layout: Layout) -> dict[str, str]:
    """Keys that a config needs for vLLM alone, each with the key whose scheme it takes, or "" for 16 bits."""
    keys = dict.fromkeys(layer.container or layer.name for layer in layout.layers if layer.kind != "tower")
    found = {respelled(key, layout): key for key in keys} | dict.fromkeys(unlisted(layout), "")
    if layout.prefix == "layers":  # Its renaming of `layers.` misses the bare name of the list of blocks.
        found["model.layers"] = layout.prefix
    if layout.model_type in _ASK_FOR_FUSED:
        found |= {module: members[0].name for module, members in layout.fused.items()}
    return {alias: key for alias, key in found.items() if alias != key}


def modules(layout: Layout) -> Iterator[Module]:
    """Those of the text decoder and the head."""
    groups: dict[str, list[Layer]] = {}
    for layer in layout.layers:
        if layer.in_decoder or layer.kind == "head":
            groups.setdefault(layer.fused or layer.name, []).append(layer)
    for name, layers in groups.items():
        members = [layer.name for layer in layers if not layer.expert]
        parent, _, leaf = name.rpartition(".")
        if leaf == FUSED[0][0] and layers[0].fused:  # It asks for v_proj even in a block that has none.
            members = [f"{parent}.{member}" for member in FUSED[0][1]]
        if layout.model_type in _ASK_FOR_FUSED:
            members = [name]
        own = [moved(respelled(each, layout), layout) for each in (name, *members)]
        yield Module(own[0], tuple(own[1:]), layers)


# Which integer schemes vLLM runs in Marlin and Machete, its tuned and precompiled kernels.

MARLIN_WIDTHS = (4, 8)


def takes_marlin(scheme: Scheme) -> bool:
    """Marlin has zero points at 4 bits only. Humming runs all other integers."""
    return scheme.bits in (MARLIN_WIDTHS if scheme.sym else (4,))


def kernel_advice(schemes: Iterable[Scheme]) -> list[str]:
    integers = sorted(scheme for scheme in schemes if scheme.quantized and scheme.data_type == "int")
    others, notes = [scheme for scheme in integers if not takes_marlin(scheme)], list[str]()
    widths = ", ".join(dict.fromkeys(str(scheme.bits) for scheme in others if scheme.bits not in MARLIN_WIDTHS))
    kinds = [f"{widths}-bit layers"] * bool(widths) + ["8 bits with zero points"] * any(s.bits == 8 for s in others)
    if kinds:
        notes.append(
            f"vLLM leaves its fastest kernels (Marlin, Machete) for {' and '.join(kinds)}, and compiles Humming "
            "kernels for them as it starts. " + Wording("{bits:4,8,16} stays on the fastest.")
        )
    if any(scheme.integer_inputs and takes_marlin(scheme) for scheme in integers):
        notes.append(
            "vLLM rounds inputs to 8-bit integers only in its Humming kernels. Where Marlin or Machete take a layer "
            "of 4 or 8 bits, they multiply at 16 bits: no faster, and with less KL than we measure."
        )
    return notes


# Which of vLLM's kernels runs a block's routed experts, and what each can take.


class Experts(NamedTuple):
    """A block's routed experts, as one GPU holds them."""

    hidden: int
    width: int
    scheme: Scheme
    pads: bool  # Whether the format's reader pads the width to Marlin's tiles.

    @classmethod
    def of(cls, layer: Layer, scheme: Scheme, tensor_parallel: int, pads: bool = False) -> "Experts | None":
        """A down projection has both sizes, so it answers for its block. None for any other layer."""
        if layer.role != "expert_down":
            return None
        return cls(layer.rows, layer.columns // tensor_parallel, scheme, pads)

    @property
    def shape(self) -> str:
        return f"hidden size {self.hidden} and expert width {self.width} a GPU"

    @property
    def weight_only_integers(self) -> bool:
        return self.scheme.data_type == "int" and self.scheme.act_bits == 16

    @property
    def fit_marlin(self) -> bool:
        """Return whether Marlin runs them, for integers. Marlin is the first choice on all capabilities but 9.0."""
        tile = max(1 if self.pads else 64, self.scheme.group_size)
        return takes_marlin(self.scheme) and self.hidden % 128 == 0 and self.width % tile == 0

    @property
    def scrambled(self) -> bool:
        """vLLM orders the scales of gate and up for Marlin as if the expert width were their number of columns."""
        group = self.scheme.group_size
        return self.weight_only_integers and self.fit_marlin and (self.width == group) != (self.hidden == group)

    def why_not_runnable(self, capability: float) -> str | None:
        """Return why they would fail on any GPU from `capability` on."""
        return self._why_not_integers() if self.weight_only_integers else self._why_not_floats(capability)

    def _why_not_integers(self) -> str | None:
        group = self.scheme.group_size
        if group == -1 and not self.fit_marlin:
            return f"{self.shape} miss Marlin, and vLLM's other kernels have no per-row scales for experts"
        if self.scrambled:
            whole = "the width a GPU" if self.width == group else "the hidden size"
            return f"vLLM's Marlin experts silently go wrong when the group size equals {whole}, {group}"
        return None

    def _why_not_floats(self, capability: float) -> str | None:
        scheme = self.scheme
        native_from = {NVFP4: float("inf"), NVFP4_A4: HUMMING_FIRST, FP8: FP8_KERNELS, FP8_STATIC: FP8_KERNELS}.get(
            scheme, 0.0
        )
        # Marlin's tiles are 64 x 128 either way round. It pads the width to 64, and for NVFP4 to 128 if need be.
        tiled = self.hidden % 128 == 0 or (self.hidden % 64 == 0 and (scheme.bits == 4 or -self.width % 128 < 64))
        if capability < native_from and not tiled:
            return f"{self.shape} fit no tile of Marlin, which runs {scheme.label} experts at capability {capability}"
        if scheme == NVFP4_A4 and self.width % 64:
            return f"vLLM's CUTLASS kernel for 4-bit inputs needs experts in multiples of 64 a GPU, not {self.width}"
        return None


def why_not_per_row(scheme: Scheme, capability: float) -> str | None:
    if scheme == Scheme(scheme.bits, -1, sym=scheme.sym) and capability <= HUMMING_FIRST:
        return f"vLLM fails on per-row experts at capability {HUMMING_FIRST} " + Wording(
            "({capability:10.0} leaves that GPU out)"
        )
    return None


def kernel_findings(schemes: Mapping[str, Scheme], layout: Layout, tensor_parallel: int, pads: bool) -> list[Finding]:
    """Integer experts that run, but miss the Marlin kernel."""
    slow = {}
    for layer in layout.layers:
        scheme = schemes[layer.name]
        grouped = takes_marlin(scheme) and scheme.group_size != -1
        experts = Experts.of(layer, scheme, tensor_parallel, pads) if grouped else None
        if experts and experts.weight_only_integers and not experts.fit_marlin:
            slow[layer.fused or layer.name] = f"{experts.shape} miss Marlin, so vLLM uses its slower fallback"
    return findings_by("warning", slow, "Use a smaller group size or fewer GPUs, where the shapes allow.")


# Where vLLM's code for a model family takes no packed weights.

# Endings of the names of Linears that it builds without the quantization config, or whose `.weight` it reads itself.
_INDEXER = ("indexer.wk", "indexer.weights_proj")  # Of sparse attention: DeepSeek V3.2 and V4, GLM-5.
_COMPRESSOR = tuple(f"compressor.{leaf}" for leaf in ("wkv", "wgate", "kv_proj", "gate_proj"))
_GROUPED_OUTPUT = ("wo_a", "o_a_proj")
_RESIDUAL_MIXERS = ("self_attention_res_proj", "mlp_res_proj", "output_attn_res_proj", "hc_fn", "hc_head_fn")
_UNPACKED = (*_INDEXER, *_COMPRESSOR, *_GROUPED_OUTPUT, *_RESIDUAL_MIXERS)
_UNPACKED_BY_FAMILY = {"jamba": tuple(f"mamba.{leaf}" for leaf in ("in_proj", "x_proj", "dt_proj", "out_proj"))}
_TAKE_FP8 = ("indexer.wk", "wo_a")  # As DeepSeek publishes them.

_UNPACKED_HEADS = {
    *("bloom", "deepseek_v4", "deepseek_v41", "falcon_h1", "falcon_mamba", "gpt_oss", "jamba", "mamba", "mamba2"),
    *("opt", "phimoe", "plamo3", "qwen3_next", "qwen4_exp", "step3_text", "zamba2"),
}

# Families whose embedding it builds with the quantization config, and whose head it then loads apart.
PACKED_EMBEDDINGS = (
    *("llama", "mistral", "granite", "olmoe", "stablelm", "gemma3_text"),
    *("qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"),
)

# Families that it cannot load once their main layers are packed, and what those are. transformers can.
_UNSERVED = {
    **dict.fromkeys(("mamba", "falcon_mamba"), ("Mamba 1 layers", ".mixer.")),
    "bloom": ("attention", ".query_key_value"),
    "hy_v4": ("gate and up projections", ".mlp."),
    **dict.fromkeys(("gpt_oss", "granitemoehybrid"), ("experts", ".experts.")),
}
# Families whose experts it finds only under the names w1, w2 and w3.
NUMBERED_EXPERTS = {"deepseek_v4", "deepseek_v41", "kimi_linear", "lfm2_moe", "minimax_m2", "minimax_m3", "phimoe"}
# Families with Mamba 2, and where their configs state its number of groups.
_MAMBA_GROUPS = {
    **dict.fromkeys(("falcon_h1", "granitemoehybrid"), "mamba_n_groups"),
    **dict.fromkeys(("mamba2", "nemotron_h"), "n_groups"),
    "zamba2": "mamba_ngroups",
}


def why_unpacked(name: str, scheme: Scheme | None = None) -> str | None:
    """Return why a layer cannot be packed under this scheme, or without one under any."""
    plain_fp8 = scheme and scheme.bits == 8 and scheme.data_type in ("fp", "fp_block", "float_block", "mx_fp")
    return None if plain_fp8 and name.endswith(_TAKE_FP8) else _why_listed(name, _UNPACKED)


def why_unpacked_in_family(layer: Layer, layout: Layout) -> str | None:
    if layer.kind == "head" and layout.model_type in _UNPACKED_HEADS:
        return f"vLLM keeps the head of {layout.model_type} at 16 bits"
    return _why_listed(layer.name, _UNPACKED_BY_FAMILY.get(layout.model_type, ()))


def why_not_replicated(layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
    """A single group of Mamba 2 is copied to every GPU, by code that knows only tensors called `weight`."""
    groups = layout.setting(_MAMBA_GROUPS.get(layout.model_type, ""))
    is_fp8 = scheme.bits == 8 and scheme.data_type != "int"
    if groups == 1 < tensor_parallel and layer.name.endswith(".in_proj") and not is_fp8:
        return f"vLLM cannot split a packed Mamba 2 layer of one group across {tensor_parallel} GPUs"
    return None


def _why_listed(name: str, endings: tuple[str, ...]) -> str | None:
    ending = next((ending for ending in endings if name.endswith(f".{ending}")), None)
    return ending and f"vLLM reads {ending} as a 16-bit matrix, whatever the config says"


def why_predictor_unserved(layout: Layout) -> str | None:
    if is_mimo_v2(layout.config) and any(x.kind == "extra" and x.name.endswith(".qkv_proj") for x in layout.layers):
        return (
            "On several GPUs vLLM misreads the 16-bit qkv_proj of MiMo's multi-token predictor, so that its drafts "
            "would be rejected. Serve this checkpoint without speculative decoding there."
        )
    return None


def why_unserved(layout: Layout) -> str | None:
    if layout.model_type == "kimi_linear" and any(t.name.endswith(".self_attn.conv1d.weight") for t in layout.others):
        return "vLLM expects the source's form of conv1d, and it is joined as transformers holds it."
    if layout.model_type == "inkling_mm_model" and any(layer.container for layer in layout.layers):
        return "vLLM reads Inkling's experts only when they are stacked as modelopt writes them."
    if layout.model_type == "moss_transcribe_diarize" and any(".audio_tower." in x.name for x in layout.layers):
        return "vLLM skips the audio tower under the name that transformers saves, in a quantized model in silence."
    what, part = _UNSERVED.get(layout.model_type, ("", ""))
    if what and any(part in layer.name for layer in layout.layers):
        return f"vLLM does not load the quantized {what} of {layout.model_type}."
    return None
