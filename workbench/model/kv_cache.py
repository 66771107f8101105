"""Getting at a block's keys and values as its cache would hold them, after the rotary embedding."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.attention import CacheScales
from workbench.schemes.floats import nearest_e4m3

Change = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_ARGUMENTS = ("cache", "past_key_values")  # What versions of transformers call it.


class _Cache:
    """Stands between an attention module and its cache, if it was given one."""

    def __init__(self, change: Change, inner: Any) -> None:
        self._change, self._inner = change, inner

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        changed = self._change(keys, values)
        return changed if self._inner is None else self._inner.update(*changed, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def intercept_cache(block: nn.Module, change: Change) -> RemovableHandle:
    def substitute(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, options | {name: _Cache(change, options[name]) for name in _ARGUMENTS if name in options}

    return block.get_submodule("self_attn").register_forward_pre_hook(substitute, with_kwargs=True)


def in_fp8(values: Tensor, scale: float) -> Tensor:
    return nearest_e4m3(values.detach().float() / scale).mul_(scale).to(values.dtype)


def rounding_cache(block: nn.Module, scales: CacheScales) -> RemovableHandle:
    return intercept_cache(block, lambda keys, values: (in_fp8(keys, scales.k), in_fp8(values, scales.v)))
