"""Where vLLM's code for a model family takes no packed weights."""

from workbench.checkpoint.chunks import is_mimo_v2
from workbench.checkpoint.layout import Layer, Layout
from workbench.schemes.scheme import Scheme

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
    """Under this scheme, or without one under any."""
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
