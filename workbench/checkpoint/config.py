"""A config as transformers reads it: with defaults, aliases and derived values. config.json may omit any of them."""

import copy
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.util.files import write_json

# transformers' defaults for the plain decoders, so that reading their configs need not wait for its import.
# tests/checkpoint/test_configs.py holds them to the installed release.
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
        found = parsed_defaults(config, lambda parsed: parsed.get_text_config())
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


# Saving and training change these.
_WITHOUT_BEARING = (
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def parsed_config(config: Mapping[str, Any]) -> Any:
    """Return transformers' object for a config of a type that it knows. Each type raises errors of its own."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as parent, quiet_transformers():
        write_json((folder := Path(parent) / "model") / "config.json", config)
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def parsed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that a model's code can read of its text decoder's config, or nothing if transformers cannot."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    def readable(section: Any) -> dict[str, Any]:
        found = section.to_dict()
        properties = (name for name in dir(type(section)) if isinstance(getattr(type(section), name, None), property))
        for name in (*(name for name in properties if not hasattr(PreTrainedConfig, name)), *section.attribute_map):
            with suppress(Exception):  # One that differs by block has no single value.
                found[name] = getattr(section, name)
        return found

    if str(config.get("model_type")) not in CONFIG_MAPPING:
        return {}
    with suppress(Exception), quiet_transformers():
        parsed = parsed_config(config)
        settings = readable(parsed) | readable(parsed.get_text_config())
        del settings["_name_or_path"]  # That of a temporary folder.
        kind = "full_attention" if settings.get("attention_chunk_size") is None else "chunked_attention"
        kind = kind if settings.get("sliding_window") is None else "sliding_attention"
        kinds = settings.get("layer_types") or [kind] * settings.get("num_hidden_layers", 0)
        return settings | {"layer_types": list(kinds)}
    return {}


def parsed_defaults(config: Mapping[str, Any], section: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the keys of its own type that transformers would save for a section, or nothing if it cannot."""
    from transformers import PreTrainedConfig

    if excess(config):
        return {}
    with suppress(Exception):
        common, found = PreTrainedConfig().to_dict(), section(parsed_config(json.loads(as_key(config)))).to_dict()
        return {key: value for key, value in found.items() if key not in common}
    return {}


def effective_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with defaults filled in and old keys renamed, and without the keys that change no logit."""
    from transformers import CONFIG_MAPPING

    def bearing(section: Mapping[str, Any]) -> dict[str, Any]:
        kept = ((str(key), value) for key, value in section.items() if key not in _WITHOUT_BEARING)
        return {key: bearing(value) if isinstance(value, Mapping) else value for key, value in kept}

    with suppress(Exception), quiet_transformers():  # An unknown or invalid config stands for itself.
        config = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config))).to_dict()
    return bearing(config)


def require_decoder(name: str, config: Mapping[str, Any], parsed: Any) -> None:
    """Our measurements and formats are for models that predict each token from those before it.

    `parsed` is transformers' form of the config, with its defaults, if there is one.
    """
    from transformers.models.auto import modeling_auto as auto

    model_type, settings = str(config.get("model_type")), parsed.to_dict() if parsed else effective_config(config)
    text = settings.get("text_config")
    sections = [settings, text] if isinstance(text, dict) else [settings]
    if any(section.get("is_encoder_decoder") for section in sections):
        kind = "an encoder-decoder"
    elif model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not any(
        section.get("is_decoder") or section.get("causal") for section in sections
    ):
        kind = "an encoder, which reads in both directions"
    else:
        return
    raise WorkbenchError(f"{name} ({model_type}) is {kind}. Give a causal language model, with or without vision.")


def model_class(settings: Any) -> Any:
    """The one that users load a checkpoint of this config with, if transformers has one."""
    import transformers

    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(settings) in mapping:
            return mapping[type(settings)]
    return getattr(transformers, str(next(iter(settings.architectures or ()), "")), None)
