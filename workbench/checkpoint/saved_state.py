"""Parameters in memory as `save_pretrained` would write them, converted a module at a time."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from workbench.checkpoint.merged_state import MergedState
from workbench.checkpoint.recent import Recent


class SavedState:
    def __init__(self, state: MergedState, names: Iterable[str]) -> None:
        """`names` are the parameters to give."""
        self._state = state
        self.tensors: dict[str, Tensor] = {}  # On the meta device, under their names in a file.
        self._renamed: dict[str, str] = {}  # From a name in a file to its parameter.
        self._converted: dict[str, tuple[str, ...]] = {}  # To the parameters that are converted together.
        shapes = {name: torch.empty_like(state.parameters[name], device="meta") for name in names}
        # A tensor that is only renamed comes back as the same object.
        unconverted = {id(tensor): name for name, tensor in shapes.items()}
        for name, tensor in self._as_saved(shapes).items():
            self.tensors[name] = tensor
            if id(tensor) in unconverted:
                self._renamed[name] = unconverted.pop(id(tensor))
        groups: dict[str, list[str]] = {}
        for name in unconverted.values():  # A conversion joins or splits the children of one module.
            groups.setdefault(name.rsplit(".", 2)[0], []).append(name)
        for group in map(tuple, groups.values()):
            saved = self._as_saved({name: shapes[name] for name in group})
            self._converted |= dict.fromkeys(saved, group)
        self._recent = Recent[tuple[str, ...], dict[str, Tensor]](2)

    def value(self, name: str) -> Tensor:
        """It may be the model's own tensor, so it must not be changed."""
        if name in self._renamed:
            return self._state.value(self._renamed[name])
        return self._recent.get(self._converted[name], self._convert)[name]

    def _convert(self, group: tuple[str, ...]) -> dict[str, Tensor]:
        """On the host, since a block of experts may not fit on the device twice."""
        saved = self._as_saved({name: self._state.value(name).cpu() for name in group})
        return {name: tensor.contiguous() for name, tensor in saved.items()}

    def _as_saved(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        model = self._state.model
        if getattr(model, "_hf_peft_config_loaded", False):  # `load_adapter` leaves the adapter's conversions behind.
            model = copy.copy(model)
            model._weight_conversions = None
        return revert_weight_conversion(model, parameters)
