"""A model's config as GGUF keys, and the configs that llama.cpp would run differently from transformers."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.side_files import GENERATION_CONFIG
from workbench.errors import WorkbenchError, first_line, warn
from workbench.targets.gguf.context import applied_window, context_limit, sliding_window, usual_settings
from workbench.targets.gguf.families import (
    FAMILIES,
    FULL,
    GEMMA_PERIOD,
    SIGMOID,
    SLIDING,
    SOFTMAX,
    Family,
    Settings,
    differs,
    family_of,
    full_head_size,
    head_size,
    rope_in,
)
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.names import predictor_blocks

UNSCALED = ("default", "dynamic")  # The second scales only past the context that the file declares.
_REAL = re.compile(r"(epsilon|[._]scale|freq_base(_swa)?|factor|softcapping|beta_\w+|multiplier)$")  # Keys of floats.
_MAY_BE_ZERO = re.compile(r"(sliding_window|_layers|_input|softcapping|q_lora_rank|dense_block_count|shared_count)$")
_GEMMA_27B_BLOCKS = 62  # llama.cpp knows this model, which scales its queries differently, by its depth.
# By key of generation_config.json: the name under general.sampling, and the type.
_SAMPLING: dict[str, tuple[str, type]] = {
    "sequence": ("sequence", str),
    "temperature": ("temp", float),
    **{key: (key, int) for key in ("top_k", "penalty_last_n", "mirostat")},
    **{key: (key, float) for key in ("top_p", "min_p", "xtc_probability", "xtc_threshold", "penalty_repeat")},
    **{key: (key, float) for key in ("mirostat_tau", "mirostat_eta")},
}


def known_family(layout: Layout) -> Family:
    return FAMILIES[layout.model_type]


def why_not_built(layout: Layout) -> str | None:
    """A clause that says why we cannot describe this model to llama.cpp, or None if we can."""
    if not family_of(layout):
        decoder = f" around a {layout.decoder_type} decoder" * (layout.decoder_type != layout.model_type)
        return f"we have no rules of our own for the model type {layout.model_type}{decoder}"
    try:
        return next(_obstacles(layout, _settings(layout)), None)
    except Exception as error:  # Each architecture validates its config in its own way, and only in part.
        return f"its config is not valid ({first_line(error)})"


def hyperparameters(layout: Layout, predictors: int | None = None) -> dict[str, Any]:
    """Return the keys of the architecture without its prefix. A value's Python type decides its type in the file.

    `predictors` counts the blocks of a multi-token predictor, if the file has not just those of the weights.
    """
    family, limit = known_family(layout), context_limit(layout)
    predictors = predictor_blocks(layout) * family.keeps_predictor if predictors is None else predictors
    settings = {**_settings(layout), "predictor_blocks": predictors}
    keys = _rope_keys(settings) if settings.get("rope_parameters") else {}
    for key, rule in family.keys.items():
        value = settings.get(rule) if isinstance(rule, str) else rule(settings) if callable(rule) else rule
        keys |= {} if value is None else {key: value}
    keys |= {"block_count": keys["block_count"] + predictors, "nextn_predict_layers": predictors} if predictors else {}
    keys |= {"context_length": limit.tokens} if limit else {}
    return {key: float(value) if _REAL.search(key) else value for key, value in keys.items()}


def add_hyperparameters(writer: gguf.GGUFWriter, layout: Layout, predictors: int | None = None) -> None:
    adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    adders |= {bool: writer.add_bool, list: writer.add_array}
    for key, value in hyperparameters(layout, predictors).items():
        adders[type(value)](f"{known_family(layout).architecture}.{key}", value)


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
    rope = rope_in({"rope_parameters": stated}) if isinstance(stated, Mapping) else {}
    return {"rope_type": rope.get("type", "default"), "rope_theta": layout.setting("rope_theta"), **rope}


def rope_tensors(layout: Layout) -> dict[str, np.ndarray]:
    """Return what llama.cpp divides each rotary frequency by."""
    rope = rope_of(layout)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{x}.weight": np.array(rope[f"{x}_factor"], np.float32) for x in ("long", "short")}
    if rope["rope_type"] == "proportional" and family_of(layout):  # So large a factor leaves a pair unrotated.
        pairs = np.arange(full_head_size(_settings(layout)) // 2)
        is_rotated = pairs < int(len(pairs) * rope.get("partial_rotary_factor", 1))
        return {"rope_freqs.weight": np.where(is_rotated, rope.get("factor", 1), 1e30).astype(np.float32)}
    if rope["rope_type"] != "llama3":
        return {}
    size = head_size(layout.settings)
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
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else head_size(settings)
    return math.sqrt(scalar / settings["query_pre_attn_scalar"])


def whole_config(layout: Layout) -> Settings:
    """Return the config as transformers runs it: with defaults, and with old keys in their new form."""
    read_as = known_family(layout).read_as
    return _parsed(json.dumps(dict(read_as(layout.config) if read_as else layout.config)))


def _settings(layout: Layout) -> Settings:
    config = whole_config(layout)
    return {**config["text_config"], "vision_config": config["vision_config"]} if "text_config" in config else config


@lru_cache(maxsize=4)
def _parsed(text: str) -> Settings:
    from transformers import CONFIG_MAPPING

    from workbench.checkpoint.config import quiet_transformers

    config = json.loads(text)
    with quiet_transformers():
        return CONFIG_MAPPING[config["model_type"]].from_dict(config).to_dict()


def _stretch(settings: Settings) -> float:
    rope = rope_in(settings)
    return float(rope.get("factor") or settings["max_position_embeddings"] / rope["original_max_position_embeddings"])


def _rope_keys(settings: Settings) -> dict[str, Any]:
    rope = rope_in(settings)
    kind, keys = rope["rope_type"], {"freq_base": rope["rope_theta"]}
    if kind in ("linear", "yarn"):
        keys |= {"scaling.type": kind, "scaling.factor": _stretch(settings)}
    if kind == "yarn":
        keys["scaling.original_context_length"] = rope["original_max_position_embeddings"]
        names = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        keys |= {f"scaling.yarn_{name}": rope[key] for key, name in names.items() if rope.get(key)}
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(_stretch(settings), 1), rope["original_max_position_embeddings"]))
        keys["scaling.attn_factor"] = rope.get("attention_factor") or usual
    return {f"rope.{key}": value for key, value in keys.items()}


def _obstacles(layout: Layout, settings: Settings) -> Iterator[str]:
    """Yield what keeps us from writing the model.

    Only the first is meant to be taken: later checks rely on the earlier ones.
    """
    family = known_family(layout)
    for key, allowed in {**family.fixed, "is_causal": (True, None)}.items():
        if settings.get(key) not in allowed:
            yield differs(key, settings.get(key), allowed[0])
    if settings.get("rope_parameters"):
        yield from _rope_obstacles(family, settings)
    if family.needs_head and layout.tied:
        yield f"its head is tied to the embedding, which llama.cpp does not allow for {layout.decoder_type}"
    yield from family.obstacles(layout, settings) if family.obstacles else ()
    keys = hyperparameters(layout)
    if "rope.dimension_sections" in keys and sum(keys["rope.dimension_sections"]) > head_size(settings):
        yield "its mrope_section adds up to more than the size of a head"
    for key, value in keys.items():
        if type(value) in (int, float) and not (0 < value < 2**32 or (value == 0 and _MAY_BE_ZERO.search(key))):
            yield f"its config gives {family.architecture}.{key} the value {value}, which llama.cpp cannot use"
    if not all(np.isfinite(x).all() and (x > 0).all() for x in rope_tensors(layout).values()):
        yield "its rope factors are not all positive numbers"


def _rope_obstacles(family: Family, settings: Settings) -> Iterator[str]:
    rope = rope_in(settings)
    kind, part = rope["rope_type"], rope.get("partial_rotary_factor") or 1
    if kind not in (*UNSCALED, *family.ropes):
        yield f"its rope type {kind!r} has no counterpart in llama.cpp's {family.architecture} architecture"
    is_whole = family.keys.get("rope.dimension_count", head_size) is head_size
    if is_whole and kind != "default" and part != 1:  # Unscaled, transformers ignores it too.
        yield differs("partial_rotary_factor", part, 1)
    if kind != "yarn":
        return
    yield from yarn_obstacles(rope, _stretch(settings))
    if not rope.get("truncate", True) and "rope.scaling.yarn_truncate" not in family.keys:
        yield differs("yarn truncate", False, True)
    if "rope.scaling.yarn_log_multiplier" in family.keys and rope.get("mscale_all_dim"):
        assumed = rope["mscale_all_dim"] if family.architecture == "deepseek2" else 1
        if rope.get("mscale") != assumed:
            yield differs("yarn mscale", rope.get("mscale"), assumed)
    elif rope.get("mscale") and rope.get("mscale_all_dim") and not rope.get("attention_factor"):
        yield f"its yarn rope has an mscale, which llama.cpp does not apply to {settings['model_type']}"


def yarn_obstacles(rope: Settings, stretch: float) -> Iterator[str]:
    """There are keys for these, but llama.cpp reads them for very few architectures."""
    usual = {"attention_factor": 1 + 0.1 * math.log(max(stretch, 1)), "beta_fast": 32, "beta_slow": 1}
    for key, value in usual.items():
        if rope.get(key) and not math.isclose(rope[key], value, rel_tol=1e-4):
            yield differs(f"yarn {key}", rope[key], round(value, 4))


# Whether llama.cpp would run a model, or a given GGUF file of it, with the model's own settings.

# They bound the context, or repeat what shapes say.
_WITHOUT_EFFECT = ("context_length", "vocab_size", "rope.scaling.finetuned")
# What llama.cpp takes for a key that a file lacks. Without any of the others, it does not load the file.
_DEFAULTS = {
    **{"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4, "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0},
    **{"rope.scaling.type": "linear", "attention.sliding_window": 0, "expert_weights_norm": False},
    **{"attention.sliding_window_pattern": GEMMA_PERIOD, "expert_weights_scale": 1.0, "attention.value_scale": 1.0},
    **{"rope.scaling.yarn_log_multiplier": 0.0, "attention.temperature_scale": 0.0},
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
    "gemma3n": {"hidden_size_per_layer_input": 256, "altup_num_inputs": 4, "laurel_rank": 64},
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1, "attn_temperature_tuning": True},
    "afmoe": {"mup_enabled": True},
    "starcoder": {"scale_attn_weights": True},
    "olmoe": {"norm_topk_prob": False, "clip_qkv": None},
    **{name: {"norm_topk_prob": True} for name in ("qwen3next", "qwen3moe", "qwen3vlmoe")},
}
_SIGMOID_ROUTERS = ("deepseek_v3", "glm4_moe_lite", "dots1", "exaone_moe")
_GLM_FLASH_TOKENS = 154880
_READ_YARN = ("grok", "mistral3")


def require_runnable(layout: Layout, architecture: str = "") -> None:
    """Refuse a model that llama.cpp computes otherwise, whichever file of this architecture it is given."""
    if reason := why_not_runnable(layout, architecture):
        raise WorkbenchError(
            f"llama.cpp would not run {layout.name} as transformers does, with any GGUF file, since {reason}. "
            "Use the autoround target, which transformers runs."
        )


def why_not_runnable(layout: Layout, architecture: str) -> str | None:
    if family_of(layout):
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
    if architecture == "laguna" and layout.count("sliding_window"):
        kinds = [SLIDING if block % 4 else FULL for block in range(layout.blocks)]
        if layout.setting("layer_types") != kinds:
            yield "llama.cpp gives full attention to just its first block and every fourth after it"
    if architecture == "mellum" and layout.count("sliding_window") and not sliding_window(layout):
        yield "it has a sliding_window and no sliding block, which llama.cpp cannot load"
    if architecture == "gemma3n" and layout.count("num_kv_shared_layers") != layout.blocks - 20:
        yield "llama.cpp shares the keys and values of all but its first 20 blocks"
    if architecture == "llama4" and bool(layout.setting("use_qk_norm")) == (layout.count("num_local_experts") == 128):
        yield "llama.cpp normalises queries and keys in just those models of this family that have not 128 experts"
    if architecture == "falcon" and layout.count("ffn_hidden_size") not in (0, 4 * layout.count("hidden_size")):
        yield differs("ffn_hidden_size", layout.count("ffn_hidden_size"), 4 * layout.count("hidden_size"))
    if architecture == "dbrx":
        yield "a tiny model of this family gives other logits in llama.cpp, for a cause that we do not know"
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
    """Return the keys that the converter leaves out unless the config has them, or takes from a published model."""
    if layout.decoder_type == "phi":
        return {"feed_forward_length": layout.count("intermediate_size")}
    if layout.decoder_type == "ernie4_5_moe" and (shared := layout.count("moe_num_shared_experts")):
        return {"expert_shared_feed_forward_length": shared * layout.count("moe_intermediate_size")}
    return {"expert_gating_func": SIGMOID} if layout.decoder_type in _SIGMOID_ROUTERS else {}


def require_same_settings(files: GgufFiles, layout: Layout, remedy: str, mended: Collection[str] = ()) -> None:
    """We measure a file under the source's config. The `mended` keys are not taken from this file."""
    if changed := [key for key in changed_settings(files, layout) if key.partition(".")[2] not in mended]:
        raise WorkbenchError(
            f"The settings of {files.label} differ from those of {layout.name} in {', '.join(changed[:4])}, so "
            f"llama.cpp would run it as another model. {remedy}"
        )


def changed_settings(files: GgufFiles, layout: Layout) -> list[str]:
    """Return the keys and rope tensors in which the file differs from the model, unless `why_not_runnable`."""
    theirs, rope = dict(files.settings), rope_of(layout)
    if theirs.get("rope.scaling.type") == "none":
        theirs |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}
    assumed = _DEFAULTS | {"rope.scaling.original_context_length": theirs.get("context_length")}
    if (family := family_of(layout)) and files.architecture == family.architecture:
        window = "attention.sliding_window"
        idle = {*_WITHOUT_EFFECT, *([] if window in family.keys and family.architecture != "phi3" else [window])}
        assumed |= {"expert_gating_func": SOFTMAX} if family.architecture == "deepseek2" else {}
        idle |= {"rope.scaling.original_context_length"} if rope["rope_type"] in UNSCALED else set()
        ours = hyperparameters(layout, predictors_in(files))
        changed = [key for key in _changed(_DEFAULTS | ours, assumed | theirs) if key not in idle]
    else:
        theirs = {key: value for key, value in theirs.items() if value or value is False}
        assumed = {key: value for key, value in assumed.items() if key.startswith("rope.") and "swa" not in key}
        # llama.cpp knows GLM-4.7-Flash by its sizes.
        is_flash = layout.decoder_type == "glm4_moe_lite" and layout.count("vocab_size") == _GLM_FLASH_TOKENS
        assumed["expert_gating_func"] = SIGMOID if is_flash else SOFTMAX
        changed = _changed(_copied_settings(files, layout) | unstated_settings(layout), assumed | theirs)
    expected = rope_tensors(layout)
    is_unforeseen = rope["rope_type"] == "proportional" and not expected
    held = () if is_unforeseen else (name for name in files.listed if name.startswith("rope_"))
    tensors = [name for name in sorted({*expected, *held}) if not _holds(files, name, expected.get(name))]
    return [*(f"{files.architecture}.{key}" for key in changed), *tensors]


def predictors_in(files: GgufFiles) -> int:
    count = files.settings.get("nextn_predict_layers")
    return count if type(count) is int and 0 < count < len(files.listed) else 0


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
    # If the config states no share, GLM's converter takes a half and transformers the whole.
    share = rope.get("partial_rotary_factor") or files.architecture in ("glm4", "glm4moe")
    if rope["rope_type"] != "proportional" and share and not layout.count("kv_lora_rank"):
        size = layout.count("head_dim") or layout.count("hidden_size") // layout.count("num_attention_heads", default=1)
        ours["rope.dimension_count"] = int(size * share)
    return ours


def _changed(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Return those that differ among the keys that both have. A list is compared with a list alone."""

    def differ(one: Any, other: Any) -> bool:
        if isinstance(one, int | float) and isinstance(other, int | float):
            return not math.isclose(one, other, rel_tol=1e-5)
        return type(one) is type(other) and isinstance(one, str | list) and one != other

    return [key for key in ours if differ(ours[key], theirs.get(key))]
