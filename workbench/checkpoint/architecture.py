"""What transformers knows of a model: its kind, its class, and its modules without weights."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import CONFIG
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.util.files import write_json

WITHOUT_RUNNING = "`inspect`, `analyze --data-free` and `quantize` with rtn rounding work without running it."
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


@contextmanager
def loadable_folder(config: Mapping[str, Any], files: SideFiles) -> Iterator[Path]:
    """transformers loads from folders, and not every source has one."""
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "model"  # A model's own code is imported under its folder's name.
        write_json(folder / CONFIG, config)
        files.copy_to(folder)
        yield folder


def parsed_config(config: Mapping[str, Any]) -> Any:
    """Return transformers' object for a config of a type that it knows. Each type raises errors of its own."""
    from transformers import AutoConfig

    with loadable_folder(config, SideFiles()) as folder, quiet_transformers():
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


def parsed_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of its own type that transformers would save for the text decoder, or nothing if it cannot."""
    from transformers import PreTrainedConfig

    with suppress(Exception):
        common = PreTrainedConfig().to_dict()
        return {
            key: value for key, value in parsed_config(config).get_text_config().to_dict().items() if key not in common
        }
    return {}


def effective_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """With defaults filled in and old keys renamed, and without the keys that change no logit."""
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


def require_runnable(layout: Layout, trust_remote_code: bool) -> None:
    from transformers import CONFIG_MAPPING

    if layout.model_type in CONFIG_MAPPING or (trust_remote_code and "auto_map" in layout.config):
        return
    remedy = "Upgrade transformers"
    if "auto_map" in layout.config:
        remedy = "It ships its own code: if you trust that, pass --trust-remote-code"
    raise WorkbenchError(
        f"transformers does not know the model_type {layout.model_type!r}, so {layout.name} cannot be run. "
        f"{remedy}. {WITHOUT_RUNNING}"
    )


def empty_model(
    source: WeightSource, dtype: torch.dtype, trust_remote_code: bool, config: Mapping[str, Any] | None = None
) -> Any:
    """With its parameters on the meta device. `config` takes the place of the source's own."""
    import transformers

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    code = source.side_files.only("*.py") if trust_remote_code else SideFiles()
    with loadable_folder(config or source.config, code) as folder, quiet_transformers():
        # Parameters only: buffers such as rotary frequencies are computed here and stored nowhere.
        hook = nn.modules.module.register_module_parameter_registration_hook(without_memory)
        try:
            settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            vars(settings).pop("quantization_config", None)
            sees = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
            return auto.from_config(settings, dtype=dtype, trust_remote_code=trust_remote_code)
        except Exception as error:  # Each architecture validates its config in its own way.
            raise WorkbenchError(
                f"transformers cannot build {source.name} as a causal language model ({first_line(error)}). "
                "Check config.json."
            ) from error
        finally:
            hook.remove()
