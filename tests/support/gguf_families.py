"""Tiny models to write from a template, chosen for what llama.cpp's converter does to their tensors."""

from tests.support import gguf_converter, gguf_models, tiny
from tests.support.gguf_models import LATENT, NARROW, ROUTED

# Those that need the converter. Our name: (model_type, config, published keys that transformers no longer saves).
_UNKNOWN = {
    "olmo2": ("olmo2", NARROW, {}),  # Nothing moves.
    "smollm3": ("smollm3", NARROW | {"tie_word_embeddings": True}, {}),  # Rows of q and k.
    "neox": ("gpt_neox", NARROW, {"rotary_pct": 0.25}),  # Rows of the fused qkv, and of its bias.
    "deepseek_v2": ("deepseek_v2", NARROW | ROUTED | LATENT, {}),  # Splits kv_b_proj.
    "mamba": ("mamba", NARROW | {"intermediate_size": 256, "time_step_rank": 32}, {}),  # Stores -exp(A_log).
}
# With these it splits and joins layers, moves columns, keeps a predictor, unweaves experts and keeps them in MXFP4.
FAMILIES = [*_UNKNOWN, "qwen3_next", "qwen3_5", "gemma4_text", "glm4_moe", "gpt_oss", "gpt_oss_mxfp4"]


def build(family, folder):
    if family not in _UNKNOWN:
        return gguf_models.build(family, folder / family)
    model_type, settings, published = _UNKNOWN[family]
    built = gguf_models.build_other(model_type, folder / "built", "gpt-2", settings)
    return tiny.altered(built, folder / family, **published)


def with_base(family, folder):
    """The model, and the converter's 16-bit file of it."""
    model = build(family, folder)
    return model, gguf_converter.convert(model, folder / "base.gguf", byte_level=family != "gemma4_text")


WITH_WINDOW = ["mistral", "phi3", "starcoder2", "gemma2"]  # llama.cpp applies only the last one's.


def with_window(model_type, folder):
    """A model with a sliding window of 16 tokens, and the converter's 16-bit file of it."""
    settings = NARROW | {"sliding_window": 16, "original_max_position_embeddings": 2048}
    settings |= {"query_pre_attn_scalar": 32, "tie_word_embeddings": True} if model_type == "gemma2" else {}
    model = gguf_models.build_other(model_type, folder / "model", "gpt-2", settings)
    return model, gguf_converter.convert(model, folder / "base.gguf", byte_level=True)
