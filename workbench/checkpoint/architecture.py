"""What transformers knows of a model: its modules without weights, and how their names differ from a file's."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import CONFIG
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.util.files import write_json
from workbench.util.names import natural_key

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


def effective_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """With defaults filled in and old keys renamed, and without the keys that change no logit."""
    from transformers import CONFIG_MAPPING

    def bearing(section: Mapping[str, Any]) -> dict[str, Any]:
        kept = ((str(key), value) for key, value in section.items() if key not in _WITHOUT_BEARING)
        return {key: bearing(value) if isinstance(value, Mapping) else value for key, value in kept}

    with suppress(Exception), quiet_transformers():  # An unknown or invalid config stands for itself.
        config = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config))).to_dict()
    return bearing(config)


def require_runnable(layout: Layout, trust_remote_code: bool) -> None:
    from transformers import CONFIG_MAPPING

    if layout.model_type in CONFIG_MAPPING or (trust_remote_code and "auto_map" in layout.config):
        return
    remedy = "Upgrade transformers"
    if "auto_map" in layout.config:
        remedy = "It ships its own code: if you trust that, pass --trust-remote-code"
    raise WorkbenchError(
        f"transformers does not know the model_type {layout.model_type!r}, so {layout.name} cannot be run. "
        f"{remedy}. `inspect`, `analyze --data-free` and `quantize` with rtn rounding work without running it."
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


class Conversions:
    """From tensors in files to parameters in memory, by transformers' own table."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._model, rules = model, get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._paths = {name for name, _ in model.named_modules()}

    def renamed(self, name: str) -> str:
        """The name in memory, apart from any stacking or splitting."""
        if name.rpartition(".")[0] in self._paths:
            return name
        for rule in self._renamings:
            name = rule.rename_source_key(name)[0]
        return name

    def parameter_of(self, name: str) -> str:
        """The parameter that a tensor goes into, alone or with others."""
        return self._conversion(name)[0]

    def loaded(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The parameter that these tensors, all of which go into it, make."""
        names = sorted(tensors, key=natural_key)
        parameter, rule, _ = self._conversion(names[0])
        if rule is None:
            return tensors[names[0]]
        rule = copy.deepcopy(rule)
        for name in names:
            rule.add_tensor(parameter, name, self._conversion(name)[2], tensors[name])
        value = rule.convert(parameter, model=self._model, config=self._model.config)[parameter]
        return value[0] if isinstance(value, list) else value

    def _conversion(self, name: str) -> tuple[str, Any, str | None]:
        name = self.renamed(name)
        for rule in self._converters:
            parameter, pattern = rule.rename_source_key(name)
            if pattern is not None:
                return parameter, rule, pattern
        return name, None, None
