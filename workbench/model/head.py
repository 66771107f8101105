"""The model's last step, from features to logits, for any run of tokens.

The logits of a whole batch would often take more memory than all else. Models scale, cap or mask them in their own
forward pass, so that pass is replayed on a few sample tokens, and the head is given the real features instead.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from workbench.model.replay import replaced

Projection = Callable[[Tensor], Tensor]


class _ReachedError(Exception):
    """Ends a forward pass at the head."""


class Head:
    """For a model whose head cannot be given other tokens than the batch's: its features are the logits."""

    def features(self, forward: Callable[[], Tensor]) -> Tensor:
        """[windows, length, width], from a pass that would give the logits."""
        return forward()

    def logits(self, features: Tensor, projection: Projection | None = None) -> Tensor:
        """[tokens, vocabulary] from [tokens, width], under the present weights or those that were `frozen`."""
        return features.clone()

    def frozen(self) -> Projection:
        """The present weights, which stay when others are loaded."""
        return lambda features: features


class ReplayedHead(Head):
    def __init__(self, module: Any, sample: Callable[[], Tensor]) -> None:
        """`sample` replays the model's pass without its blocks."""
        self._module, self._sample = module, sample

    def features(self, forward: Callable[[], Tensor]) -> Tensor:
        found: list[Tensor] = []

        def stop(_: Any, inputs: tuple[Tensor, ...]) -> None:
            found.append(inputs[0])
            raise _ReachedError

        with self._module.register_forward_pre_hook(stop), suppress(_ReachedError):
            forward()
        return found.pop()

    def logits(self, features: Tensor, projection: Projection | None = None) -> Tensor:
        methods = [(self._module, "forward", projection)] if projection else []
        with self._module.register_forward_pre_hook(lambda *_: features[None]), replaced(methods):
            return self._sample().flatten(0, -2)

    def frozen(self) -> Projection:
        module = copy.copy(self._module)
        module._parameters = {name: x if x is None else x.detach() for name, x in module._parameters.items()}
        return module.forward
