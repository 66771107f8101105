"""A tiny random model of any type, from transformers' default config with its sizes shrunk."""

import copy
import re

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto

from tests.support import tiny
from tests.sweep.settings import ALSO, BARE, SIZES

MOST_WEIGHTS = 30_000_000
TOKENS = torch.arange(5, 245, 5).view(2, 24)
_SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_SEEING})
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")


def auto_class(model_type):
    return transformers.AutoModelForImageTextToText if model_type in _SEEING else transformers.AutoModelForCausalLM


def shrunk(config, keeps_lists, tower=False):
    """The arguments that make a config like this one small."""
    values = {key: value for key, value in vars(config).items() if not key.startswith("_")}
    found, depth = {}, next((values[key] for key in _DEPTHS if isinstance(values.get(key), int)), None)
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth and depth > 3}
    kept = [0] if tower else _one_of_each(list(zip(*lists.values(), strict=True))) if keeps_lists else [0, 1]
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            is_tower = tower or key not in ("text_config", "llm_config", "language_config", "decoder", "ffn_config")
            found[key] = {"model_type": value.model_type} | shrunk(
                value, keeps_lists, is_tower and key != "attn_config"
            )
        elif key in lists and keeps_lists:
            found[key] = [_small(key, value[index], values) for index in kept]
        elif key in _DEPTHS and isinstance(value, int):
            found[key] = len(kept)
        elif key == "rope_parameters" and isinstance(value, dict):
            found[key] = _small_rope(value)
        elif (small := _small(key, value, values)) != value:
            found[key] = small
    return found


def _one_of_each(layers):
    """The numbers of two to four blocks that show each kind, and end as the model does."""
    kinds = [tuple(x for x in layer if isinstance(x, str | bool) or x in (0, 1)) for layer in layers]
    return sorted({0, 1, *sorted(map(kinds.index, set(kinds)))[:4]})[-4:]


def _small(key, value, values):
    if key in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
        return int(key != "bos_token_id")
    if key in ("initializer_range", "init_std") and isinstance(value, float):
        return 0.08
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$", key):
        return 304 + sorted(values).index(key) % 16 if value > 3 else value
    if key == "num_key_value_heads":
        return 2 if value == values.get("num_attention_heads") else 1
    return next((min(size, value) for pattern, size in SIZES if re.fullmatch(pattern, key) and value > 0), value)


def _small_rope(rope):
    found = {key: _small_rope(value) if isinstance(value, dict) else value for key, value in rope.items()}
    if "rope_theta" in rope and rope.get("rope_type", "default") == "default":
        pairs = int(16 * rope.get("partial_rotary_factor", 1))
        if sections := len(rope.get("mrope_section", ())):
            found["mrope_section"] = [pairs - pairs // sections * (sections - 1), *[pairs // sections] * (sections - 1)]
    return found


def _merged(settings, changes):
    nested = {k: _merged(settings[k], v) for k, v in changes.items() if k.endswith("_config") and settings.get(k) and v}
    return settings | changes | nested


def build(model_type, folder):
    """Returns the float32 model as transformers loads it again. Raises if none can be built."""
    errors = []
    for keeps_lists in (True, False):
        try:
            return _built(model_type, keeps_lists, folder)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _built(model_type, keeps_lists, folder):
    kind, auto = transformers.CONFIG_MAPPING[model_type], auto_class(model_type)
    settings = shrunk(kind(), keeps_lists)
    text = (settings.get("text_config") or {}).get("model_type")
    settings = _merged(settings, {"text_config": ALSO[text]} if text in ALSO else {})
    settings = _merged(settings, ALSO.get(model_type, {}))
    if "is_decoder" in vars(kind()) and not kind().is_encoder_decoder:
        settings["is_decoder"] = True
    with torch.device("meta"):
        count = sum(x.numel() for x in auto.from_config(kind(**copy.deepcopy(settings))).parameters())
    assert count <= MOST_WEIGHTS, f"{count:,} weights"
    torch.manual_seed(0)
    model = auto.from_config(kind(**copy.deepcopy(settings)))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's table from a token to its experts.
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            tensor.add_(0.1 * torch.randn_like(tensor))  # Norms, biases and routers at 0 or 1 would hide mistakes.
    model.to(torch.bfloat16).save_pretrained(folder)
    if model_type in BARE:
        tensors = {name.removeprefix("model."): tensor for name, tensor in tiny.tensors_of(folder).items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.tokenizer().save_pretrained(folder)
    loaded, complaints = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not complaints["missing_keys"], "transformers does not load what it saved"
    assert _runs(auto.from_pretrained(folder)) or not _runs(loaded), (
        "transformers cannot run even the source in bfloat16"
    )
    return loaded


@torch.no_grad()
def _runs(model):
    try:
        return model(input_ids=TOKENS, use_cache=False) is not None
    except Exception:
        return False
