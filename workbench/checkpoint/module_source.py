"""A transformers or PEFT model in memory, seen as the checkpoint that `save_pretrained` would write."""

import copy
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.config import text_setting
from workbench.checkpoint.decoding import copied_run, info_of
from workbench.checkpoint.families import PACKED_SUFFIXES
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.hub import cached_commits, open_repository
from workbench.checkpoint.layout import untied
from workbench.checkpoint.merged_state import MergedState, SavedState, require_mergeable
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import GENERATION_CONFIG, TOKENIZER_FILES, SideFiles
from workbench.checkpoint.source import Lineage, WeightSource
from workbench.errors import TransientError, WorkbenchError, warn
from workbench.runtime.cache import Cache

MODEL_FORMS = "a folder, a Hub id, or a transformers or PEFT model"


class ModuleSource(WeightSource):
    """The model is only read: it gets no hooks, is never run, and stays on its device."""

    location = ""

    def __init__(self, model: object, cache: Cache) -> None:
        super().__init__(cache)
        self._model = _transformers_model(model)
        if adapters := getattr(self._model, "peft_config", {}).values():
            # PEFT sets this mode when it loads an adapter, and records nothing of where it was.
            self.adapter_in_memory = "loaded" if any(config.inference_mode for config in adapters) else "trainable"
        self._origin = str(self._model.config.name_or_path or "")
        path = Path(self._origin)
        is_folder = bool(self._origin) and path.is_dir()
        # Without an owner, since training may have made it another model than the one on the Hub.
        self.name = (path.resolve() if is_folder else path).name or type(self._model).__name__
        self.folders = [path] if is_folder else []
        # A folder that has since gone looks like a Hub id too, so only the Hub's cache can tell.
        commits = cached_commits(self._origin) if self._origin and not is_folder else []
        commit = commits[0] if len(commits) == 1 else None  # transformers does not record which it loaded.
        self.lineage = Lineage(base_model=self._origin if commits else None, base_revision=commit, form="memory")

        state = MergedState(self._model)
        _require_plain_weights(self._model, state.parameters)
        self._ties = state.ties()
        left_out = {name for name, agrees in self._ties.items() if agrees}
        left_out |= set(self._model._keys_to_ignore_on_save or ())
        self._saved = SavedState(state, (name for name in state.parameters if name not in left_out))
        self._dtype = next(tensor.dtype for tensor in state.parameters.values() if tensor.is_floating_point())

    @cached_property
    def config(self) -> dict[str, Any]:
        settings = copy.deepcopy(self._model.config)
        settings.dtype, settings.architectures = self._dtype, [type(self._model).__name__]
        config = json.loads(settings.to_json_string())
        return config if all(self._ties.values()) else untied(config)

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {name: info_of(name, tensor) for name, tensor in self._saved.tensors.items()}

    def read(self, name: str, start: int, shape: tuple[int, ...], pinned: bool = False) -> Tensor:
        return copied_run(self._saved.value(name), start, shape, pinned)

    @cached_property
    def side_files(self) -> SideFiles:
        """Those of the folder or Hub repository that the model was loaded from, with its own generation settings."""
        files, commit = SideFiles(), self.lineage.base_revision
        try:
            if self.folders or self.lineage.base_model:
                files = self._inherited(open_repository(f"{self._origin}@{commit}" if commit else self._origin))
        except TransientError:
            raise
        except WorkbenchError as error:
            warn(f"The tokenizer, licence and other files of {self._origin} are not at hand. {error}")
        if (settings := getattr(self._model, "generation_config", None)) is None:
            return files
        return files.updated(SideFiles({GENERATION_CONFIG: settings.to_json_string().encode()}))

    def _inherited(self, origin: Repository) -> SideFiles:
        files = SideFiles.of(origin).needed(self.config)
        if text_setting(origin.config, "vocab_size") in (None, text_setting(self.config, "vocab_size")):
            return files
        return files.without(*TOKENIZER_FILES)  # Tokens were added since, and only the caller's tokenizer has them.


def _transformers_model(model: Any) -> Any:
    """Out of the wrappers of torch.compile, data-parallel training and PEFT."""
    from transformers import PreTrainedModel

    given = type(model).__name__
    while issubclass(type(model), nn.Module) and not isinstance(model, PreTrainedModel):
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        elif hasattr(model, "peft_config"):
            for config in model.peft_config.values():
                require_mergeable(config, "The model's adapter")
            model = model.get_base_model() if hasattr(model, "get_base_model") else model.model
        else:
            break
    if not isinstance(model, PreTrainedModel):
        raise WorkbenchError(f"The model is an object of type {given}. Pass {MODEL_FORMS}.")
    if model.get_output_embeddings() is None:
        raise WorkbenchError(
            f"The model is a {type(model).__name__}, which has no language-model head. "
            "Load it with AutoModelForCausalLM, or pass its folder or Hub id."
        )
    return model


def _require_plain_weights(model: Any, parameters: Mapping[str, Tensor]) -> None:
    def is_packed(name: str, tensor: Tensor) -> bool:
        narrow = tensor.element_size() == 1 or not tensor.is_floating_point()
        return name.endswith(PACKED_SUFFIXES) or (name.endswith(".weight") and narrow)

    packed = any(is_packed(*pair) for pair in parameters.items())
    if packed or getattr(model.config, "quantization_config", None) or getattr(model, "is_quantized", False):
        raise WorkbenchError(
            "The model in memory is already quantized. Pass the folder or Hub id of the 16-bit, FP8 or MXFP4 model "
            "that it came from; for QLoRA, save the adapter and pass its folder."
        )
    for name, tensor in parameters.items():
        if tensor.is_meta or (not tensor.numel() and name.endswith(".weight")) or type(tensor.data) is not torch.Tensor:
            raise WorkbenchError(
                f"{name} is offloaded, sharded or quantized, so its values are not at hand. "
                "Pass the model's folder or Hub id, from which it is read a block at a time."
            )
