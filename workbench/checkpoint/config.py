"""A config as transformers reads it: with defaults, aliases and derived values. config.json may omit any of them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

# transformers' defaults for the plain decoders, so that reading their configs need not wait for its import.
# tests/test_configs.py holds them to the installed release.
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN |= {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN |= {"bos_token_id": None, "eos_token_id": None}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "max_position_embeddings": 131072}
_MISTRAL |= {"num_key_value_heads": 8, "sliding_window": 4096}
_SMOLLM3 = _LLAMA | {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16}
_SMOLLM3 |= {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "no_rope_layer_interval": 4}
_SMOLLM3 |= {"tie_word_embeddings": True, "bos_token_id": 128000, "eos_token_id": 128001, "pad_token_id": 128004}
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
PLAIN_DECODERS = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "granite": _LLAMA | dict.fromkeys(_MULTIPLIERS, 1.0),
    "smollm3": _SMOLLM3,
}
_QWENS = ("qwen2", "qwen3")
# Vision-language models that keep a plain decoder, with its own defaults, under `model.language_model`.
NESTING = ("mage_vl", "mistral3", "llava", "llava_next", "llava_onevision", "internvl")
_LIMITS = {r"((num|n|encoder|decoder)_\w*)?(layers?|blocks)|depth": 2000, r"\w*experts": 100_000}  # By config key.


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the text decoder's settings. A key that it lacks is taken from the config around it.

    Where transformers knows the model, `layer_types` is always among them, as its cache derives it.
    A config that transformers does not know, or rejects, stands for itself.
    """
    return _text_settings(as_key(config))


def text_setting(config: Mapping[str, Any], key: str) -> Any:
    return text_settings(config).get(key)


def stated_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return only what config.json says of the text decoder."""
    return {**config, **_nested(config)}


def omitted_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text decoder's single values that config.json leaves to transformers. Other loaders have their own."""
    stated = _nested(config) or config
    if is_plain(config):
        found = {key: text_setting(config, key) for key in PLAIN_DECODERS[stated["model_type"]] if key != "rope_theta"}
    else:
        from workbench.checkpoint.architecture import parsed_defaults

        found = {} if excess(config) else parsed_defaults(json.loads(as_key(config)))
    single = (key for key, value in found.items() if not isinstance(value, dict | list | tuple))
    return {key: found[key] for key in single if key not in stated and not key.endswith("_token_id")}


def is_plain(config: Mapping[str, Any]) -> bool:
    """Whether the text decoder is one of `PLAIN_DECODERS`, whose settings are known without transformers."""
    nested, kind = _nested(config), str(config.get("model_type"))
    return kind in NESTING and str(nested.get("model_type")) in PLAIN_DECODERS if nested else kind in PLAIN_DECODERS


def excess(section: Mapping[str, Any]) -> str | None:
    """A count so large that building the model would not end."""
    for key, value in section.items():
        if isinstance(value, dict) and (found := excess(value)):
            return found
        for pattern, limit in _LIMITS.items():
            if isinstance(value, int) and value > limit and re.fullmatch(pattern, key):
                return f"{key} = {value:,}, and the limit is {limit:,}"
    return None


def as_key(config: Mapping[str, Any]) -> str:
    return json.dumps({key: value for key, value in config.items() if not key.startswith("quantization")})


def is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _nested(config: Mapping[str, Any]) -> dict[str, Any]:
    nested = config.get("text_config") or config.get("llm_config")
    return nested if isinstance(nested, dict) else {}


@lru_cache(maxsize=8)
def _text_settings(key: str) -> Mapping[str, Any]:
    config = json.loads(key)
    stated, nested = stated_settings(config), _nested(config)
    if excess(config):
        return stated
    if is_plain(config):
        return stated | _plain_settings(nested or config)
    from workbench.checkpoint.architecture import parsed_settings

    # A model with its own code usually keeps one of transformers' decoders in its text section.
    parsed = parsed_settings(config) or parsed_settings(nested)
    # Runtimes choose their code by the type that the file states, which transformers may map to another.
    return stated | parsed | {key: value for key, value in (nested or config).items() if key == "model_type"}


def _plain_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = config["model_type"]
    found = PLAIN_DECODERS[kind] | dict(config)
    hidden, heads, depth = (found[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    if not all(map(is_count, (hidden, heads, depth))):
        return {}
    found["num_key_value_heads"] = found.get("num_key_value_heads") or heads
    found["head_dim"] = found.get("head_dim") or hidden // heads
    if kind in _QWENS and not found.get("use_sliding_window"):
        found["sliding_window"] = None
    with suppress(TypeError, ValueError, ZeroDivisionError):  # transformers rejects the config, and says why.
        found["rope_parameters"] = found["rope_scaling"] = _plain_rope(found)
        found["layer_types"] = found.get("layer_types") or _plain_layer_types(kind, found)
    return found


def _plain_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    rope = {"rope_type": rope.get("type", "default"), "rope_theta": settings["rope_theta"]} | rope
    if rope["rope_type"] in ("llama3", "yarn", "longrope"):
        rope.setdefault("original_max_position_embeddings", settings["max_position_embeddings"])
    return rope


def _plain_layer_types(kind: str, settings: Mapping[str, Any]) -> list[str]:
    blocks, slides = range(settings["num_hidden_layers"]), settings.get("sliding_window") is not None
    if kind == "smollm3":
        with_rope = settings.get("no_rope_layers") or [(n + 1) % settings["no_rope_layer_interval"] for n in blocks]
        sliding = [slides and settings.get("use_sliding_window") and not flag for flag in with_rope]
    else:
        first = settings["max_window_layers"] if kind in _QWENS else 0
        sliding = [slides and block >= first for block in blocks]
    return ["sliding_attention" if flag else "full_attention" for flag in sliding]


def is_text_form(config: Mapping[str, Any], whole: Mapping[str, Any]) -> bool:
    """Return whether a config is of the text decoder alone of the vision-language model that `whole` describes."""
    is_inner = isinstance(whole.get("text_config"), Mapping) and config.get("model_type") != whole.get("model_type")
    return is_inner and config.get("model_type") == text_settings(whole).get("model_type")
