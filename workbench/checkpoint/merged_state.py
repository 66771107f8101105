"""A model's parameters with its PEFT adapters merged, one module at a time. The model itself is only read."""

import copy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from workbench.errors import WorkbenchError, first_line

# The last few results of a costly read, for threads that take one tensor in runs of rows.

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Unlike `lru_cache` on a method it makes no cycle, which would keep a user's model alive until a collection."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._values: dict[Key, Value] = {}

    def get(self, key: Key, compute: Callable[[Key], Value]) -> Value:
        with self._lock:
            if key not in self._values:
                if len(self._values) == self._size:
                    del self._values[next(iter(self._values))]
                self._values[key] = compute(key)
            return self._values[key]


# Given a parameter that only holds a place, its value; None for any other.
Loader = Callable[[Tensor], Tensor | None]


class MergedState:
    def __init__(self, model: Any, load: Loader = lambda _: None) -> None:
        """`model` is a transformers model, in which PEFT may have wrapped modules."""
        self.model, self._load = model, load
        self._wrappers = {_plain(path): wrapper for path, wrapper in _wrappers_in(model)}
        self.owners: dict[str, str] = {}  # For each parameter inside a wrapper, the wrapper's path.
        # Unmerged, under the names that the model has without PEFT.
        inside = tuple(f"{path}." for path in self._wrappers)
        named = ((_plain(name), tensor) for name, tensor in model.state_dict(keep_vars=True).items())
        self.parameters = {name: tensor for name, tensor in named if not name.startswith(inside)}
        for path, wrapper in self._wrappers.items():
            for name, tensor in _wrapped(wrapper).state_dict(prefix=f"{path}.", keep_vars=True).items():
                self.parameters[name], self.owners[name] = tensor, path
        self._merged = Recent[str, dict[str, Tensor]](3)

    def value(self, name: str) -> Tensor:
        """It may be the model's own tensor, so it must not be changed."""
        if name not in self.owners:
            loaded = self._load(self.parameters[name])
            return self.parameters[name].detach() if loaded is None else loaded
        return self._merged.get(self.owners[name], self._merge)[name]

    def ties(self) -> dict[str, bool]:
        """Return, for each parameter that the config ties to another, whether their values still agree."""
        found = {}
        for name, other in self.model.all_tied_weights_keys.items():
            if name in self.parameters and other in self.parameters:
                shared = self.parameters[name] is self.parameters[other] and not {name, other} & self.owners.keys()
                found[name] = shared or torch.equal(self.value(name).cpu(), self.value(other).cpu())
        return found

    def _merge(self, path: str) -> dict[str, Tensor]:
        """Merge one module by PEFT's own code, on a copy, so that the values are those of `merge_and_unload`."""
        wrapper = self._wrappers[path]
        loaded = ((parameter, self._load(parameter)) for parameter in wrapper.parameters())
        copies = {id(parameter): nn.Parameter(value, False) for parameter, value in loaded if value is not None}
        try:
            with torch.no_grad():
                module = _merged_module(copy.deepcopy(wrapper, copies))
        except (RuntimeError, ValueError, TypeError) as error:
            raise WorkbenchError(
                f"PEFT cannot merge the adapter into {path} ({first_line(error)}). Check the adapter's config."
            ) from error
        return {name: t.to(self.parameters[name].dtype) for name, t in module.state_dict(prefix=f"{path}.").items()}


def require_mergeable(config: Any, adapter: str) -> None:
    """`config` is PEFT's."""
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        raise WorkbenchError(
            f"{adapter} acts on prompts or on some tokens only, so it cannot be merged into weights. "
            "Pass the base model, and use the adapter with its checkpoint."
        )


def _plain(name: str) -> str:
    """Return a name without the part that torch.compile adds to the names inside a compiled module."""
    return name.replace("._orig_mod", "")


def _wrappers_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    if "peft" not in sys.modules:
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield path + name, child
        else:
            yield from _wrappers_in(child, f"{path}{name}.")


def _wrapped(wrapper: Any) -> nn.Module:
    """The module that takes the wrapper's place after a merge."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if isinstance(wrapper, BaseTunerLayer):
        return wrapper.get_base_layer()
    trained = getattr(wrapper, "modules_to_save", {})
    active = [name for name in wrapper.active_adapters if name in trained and not wrapper.disable_adapters]
    return trained[active[0]] if active else wrapper.original_module


def _merged_module(wrapper: Any) -> nn.Module:
    """Changes `wrapper`."""
    merge = not (wrapper.disable_adapters or (getattr(type(wrapper), "merged", None) and wrapper.merged))
    if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if hasattr(wrapper.base_layer, "base_layer"):  # Adapters of several kinds wrap one another.
        wrapper.base_layer = _merged_module(wrapper.base_layer)
    if merge:
        wrapper.merge()
    return wrapper.get_base_layer()


# Parameters in memory as `save_pretrained` would write them, converted a module at a time.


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
        """Convert a group on the host, since a block of experts may not fit on the device twice."""
        saved = self._as_saved({name: self._state.value(name).cpu() for name in group})
        return {name: tensor.contiguous() for name, tensor in saved.items()}

    def _as_saved(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        model = self._state.model
        if getattr(model, "_hf_peft_config_loaded", False):  # `load_adapter` leaves the adapter's conversions behind.
            model = copy.copy(model)
            model._weight_conversions = None
        return revert_weight_conversion(model, parameters)
