"""What transformers knows of a model: its kind, its class, and its modules without weights."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.config import quiet_transformers
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import CONFIG
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, first_line
from workbench.util.files import write_json

WITHOUT_RUNNING = "`inspect`, `analyze --data-free` and `quantize` with rtn rounding work without running it."


@contextmanager
def loadable_folder(config: Mapping[str, Any], files: SideFiles) -> Iterator[Path]:
    """transformers loads from folders, and not every source has one."""
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "model"  # A model's own code is imported under its folder's name.
        write_json(folder / CONFIG, config)
        files.copy_to(folder)
        yield folder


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
    """Build the model with its parameters on the meta device. `config` takes the place of the source's own."""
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
