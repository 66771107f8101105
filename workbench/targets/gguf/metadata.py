"""A model's config as GGUF keys, and the configs that llama.cpp would run differently from transformers."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import ExpertGatingFuncType

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.side_files import GENERATION_CONFIG
from workbench.errors import WorkbenchError, first_line, warn
from workbench.targets.gguf.context import applied_window, context_limit, sliding_window, usual_settings
from workbench.targets.gguf.files import GgufFiles

ARCHITECTURES: dict[str, str] = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoeshared": "granitemoe",
    "gpt2": "gpt2",
}
LLAMA_LIKE = ("llama", "granite", "granitemoe")

Settings = Mapping[str, Any]

_SILU, _GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
# The settings that llama.cpp fixes, by architecture, each with the values that mean the same.
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {"hidden_act": _SILU},
    "qwen2": {"hidden_act": _SILU},
    "qwen2moe": {
        "hidden_act": _SILU,
        "norm_topk_prob": (False,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    },
    "qwen3": {"hidden_act": _SILU, "attention_bias": (False,)},
    "qwen3moe": {"hidden_act": _SILU, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
    | {"attention_bias": (False,)},
    "gemma3": {"hidden_activation": _GELU, "attention_bias": (False,), "use_bidirectional_attention": (False, None)},
    "phi3": {"hidden_act": _SILU},
    "granite": {"hidden_act": _SILU},
    "granitemoe": {"hidden_act": _SILU},
    "gpt2": {"activation_function": _GELU, "scale_attn_weights": (True,), "add_cross_attention": (False,)}
    | {"scale_attn_by_inverse_layer_idx": (False,)},
}
UNSCALED = ("default", "dynamic")  # The second scales only past the context that the file declares.
_ROPE_TYPES = {"llama": ("linear", "yarn", "llama3"), "phi3": ("longrope",)}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GEMMA_PERIOD = 6  # Unless the file says otherwise, every sixth block has full attention.
_GEMMA_27B_BLOCKS = 62  # llama.cpp knows this model, which scales its queries differently, by its depth.
# By key of generation_config.json: the name under general.sampling, and the type.
_SAMPLING: dict[str, tuple[str, type]] = {
    "sequence": ("sequence", str),
    "temperature": ("temp", float),
    **{key: (key, int) for key in ("top_k", "penalty_last_n", "mirostat")},
    **{key: (key, float) for key in ("top_p", "min_p", "xtc_probability", "xtc_threshold", "penalty_repeat")},
    **{key: (key, float) for key in ("mirostat_tau", "mirostat_eta")},
}


def is_known(layout: Layout) -> bool:
    return layout.decoder_type in ARCHITECTURES and layout.model_type in (layout.decoder_type, "gemma3")


def architecture_of(layout: Layout) -> str:
    return ARCHITECTURES[layout.decoder_type]


def why_not_built(layout: Layout) -> str | None:
    """A clause that says why we cannot describe this model to llama.cpp, or None if we can."""
    if not is_known(layout):
        return f"its model_type is {layout.model_type}"
    try:
        return next(_obstacles(layout, _settings(layout)), None)
    except Exception as error:  # Each architecture validates its config in its own way, and only in part.
        return f"its config is not valid ({first_line(error)})"


def hyperparameters(layout: Layout) -> dict[str, int | float | str]:
    """Return the keys of the architecture, without its prefix."""
    keys, limit = _keys(architecture_of(layout), _settings(layout)), context_limit(layout)
    return keys | ({"context_length": limit.tokens} if limit else {})


def add_hyperparameters(writer: gguf.GGUFWriter, layout: Layout) -> None:
    architecture = architecture_of(layout)
    for key, value in hyperparameters(layout).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{architecture}.{key}", value)  # type: ignore[operator]


def generation_settings(folder: Path) -> dict[str, Any]:
    path = folder / GENERATION_CONFIG
    try:
        stated = json.loads(path.read_bytes()) if path.is_file() else {}  # As leniently as transformers reads it.
    except (ValueError, RecursionError):
        stated = None
    if not isinstance(stated, dict):
        raise WorkbenchError(f"The model's {path.name} is damaged, so its stop tokens are unknown. Fix or replace it.")
    return stated


def add_sampling(writer: gguf.GGUFWriter, folder: Path) -> None:
    """llama.cpp takes these as defaults. They change no logit, so a bad one is left out with a warning."""
    stated = generation_settings(folder)
    for key, (name, kind) in _SAMPLING.items():
        if (value := stated.get(key)) is None:
            continue
        if kind is str and isinstance(value, str):
            writer.add_string(f"general.sampling.{name}", value)
        elif kind is not str and type(value) in (int, float) and abs(value) < 2**31 and kind(value) == value:
            (writer.add_int32 if kind is int else writer.add_float32)(f"general.sampling.{name}", kind(value))
        else:
            warn(f"{GENERATION_CONFIG} has an unusable {key}, so the GGUF file has no default for it.")


def rope_of(layout: Layout) -> Settings:
    """Return the rope of the blocks with full attention, also from a config that transformers does not know."""
    stated = layout.setting("rope_parameters") or layout.setting("rope_scaling")
    rope = _rope({"rope_parameters": stated}) if isinstance(stated, Mapping) else {}
    return {"rope_type": rope.get("type", "default"), "rope_theta": layout.setting("rope_theta"), **rope}


def rope_tensors(layout: Layout) -> dict[str, np.ndarray]:
    """Return what llama.cpp divides each rotary frequency by."""
    rope = rope_of(layout)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{x}.weight": np.array(rope[f"{x}_factor"], np.float32) for x in ("long", "short")}
    if rope["rope_type"] != "llama3":
        return {}
    size = _head_size(layout.settings)
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    )
    # Frequencies that turn often within the original context are kept, slow ones are scaled, and the rest blended.
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


def query_factor(layout: Layout) -> float:
    """What makes up, in Gemma 3's query norms, for a scale of queries that llama.cpp takes from the model's shape."""
    settings = _settings(layout)
    is_27b = settings["num_hidden_layers"] == _GEMMA_27B_BLOCKS
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else _head_size(settings)
    return math.sqrt(scalar / settings["query_pre_attn_scalar"])


def _settings(layout: Layout) -> Settings:
    """The text decoder's config as transformers runs it: with defaults, and with old keys in their new form."""
    return _parsed(json.dumps(dict(layout.config)))


@lru_cache(maxsize=4)
def _parsed(text: str) -> Settings:
    from transformers import CONFIG_MAPPING

    from workbench.checkpoint.config import quiet_transformers

    config = json.loads(text)
    with quiet_transformers():
        return CONFIG_MAPPING[config["model_type"]].from_dict(config).get_text_config().to_dict()


def _rope(settings: Settings) -> Settings:
    rope = settings.get("rope_parameters") or {}
    return rope.get("full_attention") or rope


def _head_size(settings: Settings) -> int:
    return settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]


def _stretch(settings: Settings) -> float:
    rope = _rope(settings)
    return float(rope.get("factor") or settings["max_position_embeddings"] / rope["original_max_position_embeddings"])


def _slides(settings: Settings) -> bool:
    return "sliding_attention" in (settings.get("layer_types") or ["sliding_attention"])


def _keys(architecture: str, settings: Settings) -> dict[str, int | float | str]:
    """Return the keys without the architecture's prefix. A value's Python type decides its type in the file."""
    if architecture == "gpt2":
        return {
            "block_count": settings["n_layer"],
            "context_length": settings["n_positions"],
            "embedding_length": settings["n_embd"],
            "feed_forward_length": settings["n_inner"] or 4 * settings["n_embd"],
            "attention.head_count": settings["n_head"],
            "attention.layer_norm_epsilon": float(settings["layer_norm_epsilon"]),
        }
    keys = {
        "block_count": settings["num_hidden_layers"],
        "context_length": settings["max_position_embeddings"],
        "embedding_length": settings["hidden_size"],
        "feed_forward_length": settings["intermediate_size"],
        "attention.head_count": settings["num_attention_heads"],
        "attention.head_count_kv": settings["num_key_value_heads"] or settings["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": float(settings["rms_norm_eps"]),
        **_rope_keys(architecture, settings),
    }
    if settings.get("head_dim") and architecture not in ("phi3", "granite", "granitemoe"):
        keys["attention.key_length"] = keys["attention.value_length"] = settings["head_dim"]
    if architecture.endswith("moe") or settings["model_type"] == "mixtral":
        keys["expert_count"] = settings.get("num_local_experts") or settings["num_experts"]
        keys["expert_used_count"] = settings["num_experts_per_tok"]
    if architecture in ("qwen2moe", "qwen3moe"):
        keys["expert_feed_forward_length"] = settings["moe_intermediate_size"]
    if architecture == "qwen2moe":
        keys["expert_shared_feed_forward_length"] = settings["shared_expert_intermediate_size"]
    if settings["model_type"] == "granitemoeshared" and settings["shared_intermediate_size"]:
        keys["expert_shared_feed_forward_length"] = settings["shared_intermediate_size"]
    if architecture in LLAMA_LIKE:
        keys |= {"vocab_size": settings["vocab_size"], "rope.dimension_count": _head_size(settings)}
    if architecture.startswith("granite"):
        keys |= {key: float(settings[name]) for key, name in _GRANITE_SCALES.items()}
    if architecture == "phi3":
        keys["attention.sliding_window"] = settings["sliding_window"] or 0
    if architecture == "gemma3" and _slides(settings):
        keys["attention.sliding_window"] = settings["sliding_window"]
        if (period := settings["layer_types"].index("full_attention") + 1) != _GEMMA_PERIOD:
            keys["attention.sliding_window_pattern"] = period
    if architecture == "gemma3" and settings["final_logit_softcapping"]:
        keys["final_logit_softcapping"] = float(settings["final_logit_softcapping"])
    return keys


def _rope_keys(architecture: str, settings: Settings) -> dict[str, int | float | str]:
    rope = _rope(settings)
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    keys: dict[str, Any] = {"freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        keys |= {"scaling.type": kind, "scaling.factor": _stretch(settings)}
    if kind == "yarn":
        keys["scaling.original_context_length"] = original
        names = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        keys |= {f"scaling.yarn_{name}": float(rope[key]) for key, name in names.items() if rope.get(key)}
    if architecture == "phi3":
        keys["scaling.original_context_length"] = original or settings["original_max_position_embeddings"]
        keys["dimension_count"] = int(_head_size(settings) * rope.get("partial_rotary_factor", 1))
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(_stretch(settings), 1), rope["original_max_position_embeddings"]))
        keys["scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
    if architecture == "gemma3":
        keys["freq_base_swa"] = float(settings["rope_parameters"]["sliding_attention"]["rope_theta"])
    return {f"rope.{key}": value for key, value in keys.items()}


def _obstacles(layout: Layout, settings: Settings) -> Iterator[str]:
    """Yield what keeps us from writing the model.

    Only the first is meant to be taken: later checks rely on the earlier ones.
    """
    architecture = ARCHITECTURES[layout.decoder_type]
    for key, allowed in (_FIXED[architecture] | {"is_causal": (True, None)}).items():
        if settings.get(key) not in allowed:
            yield differs(key, settings.get(key), allowed[0])
    if architecture != "gpt2":
        yield from _rope_obstacles(architecture, settings)
        usual = settings["hidden_size"] // settings["num_attention_heads"]
        if architecture not in ("llama", "qwen3", "qwen3moe", "gemma3") and _head_size(settings) != usual:
            yield differs("head_dim", _head_size(settings), usual)
    if architecture == "qwen2moe" and layout.tied:
        yield "its head is tied to the embedding, which llama.cpp does not allow for qwen2_moe"
    if architecture == "gemma3":
        yield from _gemma_obstacles(layout, settings)
    for key, value in _keys(architecture, settings).items():
        unset = (architecture, key, value) == ("phi3", "attention.sliding_window", 0)
        if key != "rope.scaling.type" and not unset and not (isinstance(value, int | float) and 0 < value < 2**32):
            yield f"its config gives {architecture}.{key} the value {value}, which llama.cpp cannot use"
    if not all(np.isfinite(x).all() and (x > 0).all() for x in rope_tensors(layout).values()):
        yield "its rope factors are not all positive numbers"


def _rope_obstacles(architecture: str, settings: Settings) -> Iterator[str]:
    rope = _rope(settings)
    kind, part = rope["rope_type"], rope.get("partial_rotary_factor") or 1
    if kind not in (*UNSCALED, *_ROPE_TYPES.get(architecture, ("linear", "yarn"))):
        yield f"its rope type {kind!r} has no counterpart in llama.cpp's {architecture} architecture"
    if architecture != "phi3" and kind != "default" and part != 1:  # Unscaled, transformers ignores it too.
        yield differs("partial_rotary_factor", part, 1)
    if kind == "yarn":
        yield from yarn_obstacles(rope, _stretch(settings))
        if not rope.get("truncate", True):
            yield differs("yarn truncate", False, True)
        if rope.get("mscale") and rope.get("mscale_all_dim") and not rope.get("attention_factor"):
            yield f"its yarn rope has an mscale, which llama.cpp does not apply to {settings['model_type']}"


def yarn_obstacles(rope: Settings, stretch: float) -> Iterator[str]:
    """There are keys for these, but llama.cpp reads them for very few architectures."""
    usual = {"attention_factor": 1 + 0.1 * math.log(max(stretch, 1)), "beta_fast": 32, "beta_slow": 1}
    for key, value in usual.items():
        if rope.get(key) and not math.isclose(rope[key], value, rel_tol=1e-4):
            yield differs(f"yarn {key}", rope[key], round(value, 4))


def _gemma_obstacles(layout: Layout, settings: Settings) -> Iterator[str]:
    blocks = settings["num_hidden_layers"]
    full = [kind == "full_attention" for kind in settings["layer_types"]]
    if not any(full) or full != [(block + 1) % (full.index(True) + 1) == 0 for block in range(blocks)]:
        yield "its layer_types do not have full attention at even steps, as llama.cpp needs"
    if not 0 < settings["query_pre_attn_scalar"] < math.inf:
        yield "its query_pre_attn_scalar is not a positive number"
    if not all(full) and settings["rope_parameters"]["sliding_attention"]["rope_type"] != "default":
        yield "it scales the rope of its sliding blocks, which llama.cpp does not"
    if settings["attn_logit_softcapping"]:
        yield "it has an attn_logit_softcapping, which llama.cpp does not apply to Gemma 3"
    if settings["final_logit_softcapping"] and layout.model_type == "gemma3":
        yield "llama.cpp would apply its final_logit_softcapping, which transformers ignores in a model with vision"


def differs(key: str, ours: Any, theirs: Any) -> str:
    return f"its {key} is {json.dumps(ours)}, where llama.cpp uses {json.dumps(theirs)}"


# Whether llama.cpp would run a model, or a given GGUF file of it, with the model's own settings.

# They bound the context, or repeat what shapes say.
_WITHOUT_EFFECT = ("context_length", "vocab_size", "rope.scaling.finetuned")
# What llama.cpp takes for a key that a file lacks. Without any of the others, it does not load the file.
_DEFAULTS = {
    **{"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4, "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0},
    **{"rope.scaling.type": "linear", "attention.sliding_window": 0, "attention.sliding_window_pattern": 6},
    **{"attention.scale": 0.0, "embedding_scale": 1.0, "residual_scale": 1.0, "final_logit_softcapping": 0.0},
}
# For the other families: the keys that converters copy from a config, with the config's names for them.
_COPIED = {
    "attention.head_count": ("num_attention_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.clamp_kqv": ("clip_qkv",),
    "attention.scale": ("attention_multiplier",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logit_scale", "logits_scaling"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "use_parallel_residual": ("use_parallel_residual",),
}
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "activation", "mlp_hidden_act")
# What llama.cpp has built in for other architectures, under the config's names.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "deepseek2": {"rope_interleave": True},
    "starcoder": {"scale_attn_weights": True},
    "olmoe": {"norm_topk_prob": False, "clip_qkv": None},
    **{name: {"norm_topk_prob": True} for name in ("qwen3next", "qwen3moe", "qwen3vlmoe")},
}
_READ_YARN = ("grok", "mistral3")


def require_runnable(layout: Layout, architecture: str = "") -> None:
    """Refuse a model that llama.cpp computes otherwise, whichever file of this architecture it is given."""
    if reason := why_not_runnable(layout, architecture):
        raise WorkbenchError(
            f"llama.cpp would not run {layout.name} as transformers does, with any GGUF file, since {reason}. "
            "Use the autoround target, which transformers runs."
        )


def why_not_runnable(layout: Layout, architecture: str) -> str | None:
    if is_known(layout):
        return why_not_built(layout)
    return next(_runtime_obstacles(layout, architecture), None) if architecture else None


def _runtime_obstacles(layout: Layout, architecture: str) -> Iterator[str]:
    """Yield what keeps llama.cpp from running it.

    For a family that we do not know, llama.cpp is taken to have the activation that is usual for it.
    """
    usual, rope = usual_settings(layout), rope_of(layout)
    for key in _ACTIVATIONS:
        if isinstance(usual.get(key), str) and _activation(layout.setting(key) or usual[key]) != _activation(
            usual[key]
        ):
            yield differs(key, layout.setting(key), usual[key])
    for key, value in _BUILT_IN.get(architecture, {}).items():
        if layout.settings.get(key, value) != value:
            yield differs(key, layout.setting(key), value)
    if layout.setting("is_causal") is False or layout.setting("use_bidirectional_attention") in (True, "all"):
        yield "it attends in both directions"
    if architecture == "smollm3" and layout.setting("no_rope_layers"):
        every_fourth = [int((block + 1) % 4 > 0) for block in range(layout.blocks)]
        if layout.setting("no_rope_layers")[: layout.blocks] != every_fourth:
            yield differs("no_rope_layers", layout.setting("no_rope_layers"), every_fourth)
    if layout.decoder_type == "deepseek_v2" and layout.setting("norm_topk_prob"):
        yield "llama.cpp applies its norm_topk_prob, which transformers ignores for this family"
    if architecture == "exaone4" and bool(sliding_window(layout)) != (layout.blocks == 64):
        yield "llama.cpp gives sliding and rope-free blocks to just those models of this family that have 64 blocks"
    if architecture == "gemma2":
        width = layout.count("hidden_size") // layout.count("num_attention_heads")
        scalar = width if layout.blocks == 46 else layout.setting("head_dim")  # It knows the 27B model by its depth.
        if layout.setting("query_pre_attn_scalar") != scalar:
            yield differs("query_pre_attn_scalar", layout.setting("query_pre_attn_scalar"), scalar)
    if rope["rope_type"] == "yarn" and architecture not in _READ_YARN:
        yield from yarn_obstacles(rope, rope.get("factor") or 1)


def _activation(name: object) -> str:
    """The forms of GELU differ by less than rounding to 8 bits does."""
    return "gelu" if str(name).startswith("gelu") else str(name).replace("swish", "silu")


def unstated_settings(layout: Layout) -> dict[str, int]:
    """Return keys for what transformers has built in, and the converter states only if the config does."""
    return {"expert_gating_func": ExpertGatingFuncType.SIGMOID.value} if layout.decoder_type == "deepseek_v3" else {}


def require_same_settings(files: GgufFiles, layout: Layout, remedy: str, mended: Collection[str] = ()) -> None:
    """We measure a file under the source's config. The `mended` keys are not taken from this file."""
    if changed := [key for key in changed_settings(files, layout) if key.partition(".")[2] not in mended]:
        raise WorkbenchError(
            f"The settings of {files.path} differ from those of {layout.name} in {', '.join(changed[:4])}, so "
            f"llama.cpp would run it as another model. {remedy}"
        )


def changed_settings(files: GgufFiles, layout: Layout) -> list[str]:
    """Return the keys and rope tensors in which the file differs from the model, unless `why_not_runnable`."""
    theirs, rope = dict(files.settings), rope_of(layout)
    if theirs.get("rope.scaling.type") == "none":
        theirs |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}
    assumed = _DEFAULTS | {"rope.scaling.original_context_length": theirs.get("context_length")}
    if is_known(layout) and files.architecture == architecture_of(layout):
        idle = {*_WITHOUT_EFFECT, *([] if files.architecture == "gemma3" else ["attention.sliding_window"])}
        idle |= {"rope.scaling.original_context_length"} if rope["rope_type"] in UNSCALED else set()
        changed = [x for x in _changed(_DEFAULTS | hyperparameters(layout), assumed | theirs) if x not in idle]
    else:
        theirs = {key: value for key, value in theirs.items() if value or value is False}
        assumed = {key: value for key, value in assumed.items() if key.startswith("rope.") and "swa" not in key}
        assumed["expert_gating_func"] = ExpertGatingFuncType.SOFTMAX.value
        changed = _changed(_copied_settings(files, layout) | unstated_settings(layout), assumed | theirs)
    expected = rope_tensors(layout)
    # Gemma 4 leaves some pairs unrotated by means of such a tensor.
    held = () if rope["rope_type"] == "proportional" else (name for name in files.listed if name.startswith("rope_"))
    tensors = [name for name in sorted({*expected, *held}) if not _holds(files, name, expected.get(name))]
    return [*(f"{files.architecture}.{key}" for key in changed), *tensors]


def _holds(files: GgufFiles, name: str, expected: np.ndarray | None) -> bool:
    if expected is None or name not in files.listed:
        return False
    values = files.values(name).numpy().ravel()
    return values.shape == expected.shape and np.allclose(values, expected, 1e-3)


def _copied_settings(files: GgufFiles, layout: Layout) -> dict[str, Any]:
    found = {key: (layout.setting(name) for name in names) for key, names in _COPIED.items()}
    ours = {key: next((x for x in values if x is not None), None) for key, values in found.items()}
    # Where the model has no cap at all, a file that has one differs.
    ours |= {key: 0.0 for key in _COPIED if "softcapping" in key and layout.settings.get(key, 1) is None}
    if applied_window(files.architecture, files.settings):
        ours["attention.sliding_window"] = sliding_window(layout) or None
    rope, by_kind = rope_of(layout), layout.setting("rope_parameters") or {}
    if rope.get("alpha"):  # Hunyuan's converter folds this into the base.
        return ours
    ours["rope.freq_base"] = rope["rope_theta"]
    ours["rope.freq_base_swa"] = (by_kind.get("sliding_attention") or {}).get("rope_theta")
    if rope["rope_type"] in ("linear", "yarn") and rope.get("factor") != 1:
        ours |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope.get("factor")}
    elif rope["rope_type"] in UNSCALED:
        ours["rope.scaling.factor"] = 1.0
    if rope["rope_type"] in ("yarn", "longrope"):
        ours["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] != "proportional" and rope.get("partial_rotary_factor") and not layout.count("kv_lora_rank"):
        size = layout.count("head_dim") or layout.count("hidden_size") // layout.count("num_attention_heads", default=1)
        ours["rope.dimension_count"] = int(size * rope["partial_rotary_factor"])
    return ours


def _changed(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Return those that differ among the keys that both have. Values by block are not compared."""

    def differ(one: Any, other: Any) -> bool:
        if isinstance(one, int | float) and isinstance(other, int | float):
            return not math.isclose(one, other, rel_tol=1e-5)
        return isinstance(one, str) and isinstance(other, str) and one != other

    return [key for key in ours if differ(ours[key], theirs.get(key))]
