"""Each Linear's matrices, for one block at a time.

H = sum_t |g_t| x_t x_t^T over its inputs, and G = sum_t |x_t| g_t g_t^T / |g_t| over the probe's gradients at its
outputs. The KL of a weight error E is about proportional to trace(G E H E^T).
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.checkpoint.layout import Layer
from workbench.model.replay import Batch
from workbench.model.runner import Runner
from workbench.model.skeleton import Experts
from workbench.runtime.devices import add_product, solving_device
from workbench.schemes.factors import Sketches
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.statistics import Statistics, head_key

# Token weights |g|^2 are heavy-tailed. A power below 1 lets more tokens count.
TEMPER = 0.5
_PANEL = 256
_SKETCH_ROWS = 509  # A prime, so that the first tokens of the sequences, which are much alike, fall in different rows.


class Hessians:
    """Runs sequences through the source model, and holds the matrices of the block that `advance` last ran."""

    _split, _temper = "calibration", TEMPER

    def __init__(
        self,
        runner: Runner,
        gradients: BlockGradients,
        token_weights: Mapping[str, np.ndarray],
        statistics: Statistics | None = None,
    ) -> None:
        """Start the text through the model.

        With `statistics`, the H of a tied embedding also counts the error that feedback adds to its look-ups.
        """
        self._statistics = statistics
        sequences, numbers, kept = gradients.sequences, gradients.numbers[self._split], gradients.kept[self._split]
        self._length = sequences.tokens.shape[1]
        self.tokens, self.output_tokens = len(numbers) * self._length, gradients.kept_tokens(self._split)
        self._runner, self._token_weights = runner, token_weights
        self._gradients, self._device = gradients, solving_device(runner.device)
        groups = [group for own in (kept, numbers[len(kept) :]) for group in runner.together(sequences, own)]
        self._batches = [(group, runner.start(sequences.take(group))) for group in groups]
        self.held_out = Sketches({}, {})  # Of the layers that are being rounded.
        self._span = slice(0, 0)
        self._gradient: Callable[[Tensor], Tensor]  # Reads the kept one of the running batch and block.
        self._tempered: dict[str, Tensor] = {}
        self._lower: dict[str, Tensor] = {}
        self._seen: set[str] = set()
        self._outputs: dict[str, Tensor] = {}
        self._routed: dict[str, list[tuple[Tensor, ...]]] = {}
        self._routes: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}

    def advance(self, block: int | None, layers: Collection[Layer], two_sided: Collection[Layer] = ()) -> None:
        """Run a block, or with None the head, collecting H for `layers` and G for those that are `two_sided`."""
        runner = self._runner
        self._tempered, self._lower, self._outputs, self._routed, self._routes = {}, {}, {}, {}, {}
        self._span = slice(0, 0)
        with self._watching(layers), ExitStack() as stack:
            for layer in two_sided:
                hook = runner.modules[layer.name].register_forward_hook(partial(self._watch_output, layer.name))
                stack.callback(hook.remove)
            if site := self._gradients.sites.get(-1 if block is None else block):
                stack.callback(runner.modules[site].register_forward_hook(self._take_back).remove)
            for sequences, batch in self._batches:
                self._span = slice(self._span.stop, self._span.stop + len(sequences))
                self._gradient = partial(self._gradients.get, block or 0, sequences)
                with torch.set_grad_enabled(bool(two_sided) and self._gradients.keeps(sequences[0])):
                    if block is None:
                        runner.features(batch)
                    elif (output := runner.run(batch, block)) is not None:
                        if output.requires_grad:
                            output.backward(runner.as_hidden(self._gradient(output)))
                        self._passed(batch, output.detach())
        self._seen = set(self._lower)
        for container, parts in self._routed.items():
            experts = runner.modules[container]
            assert isinstance(experts, Experts)
            inputs, chosen, shares, weights = map(torch.cat, zip(*parts, strict=True))
            parts.clear()
            for expert, tokens, share in experts.routes(chosen, shares):
                self._routes[expert] = (inputs, tokens, weights[tokens] * share.float().square() ** self._temper)

    def close(self) -> None:
        """Free the hidden states."""
        for _, batch in self._batches:
            batch.release()

    def weight(self, layer: Layer) -> Tensor:
        """Return the weight that a rounding should come near to."""
        return self._runner.source_weight(layer, self._device)

    def reached(self, layer: Layer) -> bool:
        return self._expert(layer) in self._routes if layer.container in self._routed else layer.name in self._seen

    def tokens_of(self, layer: Layer) -> int:
        return len(self._routes[self._expert(layer)][1]) if layer.container in self._routed else self.tokens

    def input_hessians(self, layers: Iterable[Layer]) -> dict[Layer, Tensor]:
        """Those of experts are made on demand: hundreds of them would not fit in memory together."""
        found, of_experts = {}, {}
        for layer in filter(self.reached, layers):
            if layer.container not in self._routed:
                found[layer] = self._finished(self._lower.pop(layer.name))
                if self._statistics and (look_ups := self._statistics.look_ups(layer)) is not None:
                    diagonal = found[layer].diagonal()
                    diagonal += diagonal.sum() * torch.tensor(look_ups, device=self._device)
                continue
            if (key := (self._expert(layer), layer.role == "expert_down")) not in of_experts:
                inputs, tokens, weights = self._routes[key[0]]
                x = key[0].inner(inputs[tokens]) if key[1] else inputs[tokens]
                of_experts[key] = self._finished(self._summed(None, x, weights, 0))
            found[layer] = of_experts[key]
        return found

    def output_hessians(self, layers: Iterable[Layer]) -> dict[Layer, Tensor]:
        found = (layer for layer in layers if layer.name in self._outputs)
        return {layer: self._finished(self._outputs.pop(layer.name)) for layer in found}

    def _passed(self, batch: Batch, output: Tensor) -> None:
        batch.hidden = output

    def _expert(self, layer: Layer) -> Any:
        return self._runner.modules[layer.container or ""].get_submodule(str(layer.expert))

    @contextmanager
    def _watching(self, layers: Collection[Layer]) -> Iterator[None]:
        runner = self._runner
        hooks: dict[Any, Any] = {}
        for layer in layers:
            if layer.container and isinstance(experts := runner.modules.get(layer.container), Experts):
                hooks[experts] = partial(self._keep_routing, layer.container)
            elif layer.kind == "embedding":
                hooks[runner.model.get_output_embeddings()] = partial(self._add, layer.name, head_key(layer.name))
            else:
                hooks[runner.modules[layer.name]] = partial(self._add, layer.name, layer.name)
        with ExitStack() as stack:
            for module, hook in hooks.items():
                stack.callback(module.register_forward_pre_hook(hook).remove)
            yield

    def _weights(self, key: str, x: Tensor) -> Tensor:
        if key not in self._token_weights:
            return torch.ones(len(x), device=x.device)
        if key not in self._tempered:  # Copied to the device once a block, not once a batch.
            self._tempered[key] = torch.tensor(self._token_weights[key], device=x.device).float() ** self._temper
        return self._tempered[key][self._span].flatten()

    def _add(self, name: str, key: str, _: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].detach().flatten(0, -2)
        self._lower[name] = self._summed(self._lower.get(name), x, self._weights(key, x), self._first_token)

    def _watch_output(self, name: str, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # Some parts, such as a sparse attention's indexer, always run so.
            return output
        sizes = torch.linalg.vector_norm(inputs[0].detach().flatten(0, -2), dim=1, dtype=torch.float32)

        def add(gradient: Tensor) -> None:
            g = gradient.flatten(0, -2).float()
            weights = sizes / g.norm(dim=1).clamp_(min=1e-20)
            self._outputs[name] = self._summed(self._outputs.get(name), g, weights, self._first_token)

        if not output.requires_grad:  # The graph starts here. A copy, since the model may change it in place.
            output = output.requires_grad_().clone()
        output.register_hook(add)
        return output

    def _take_back(self, _: Any, __: Any, output: Tensor) -> Tensor:
        """Take attention backwards from its kept gradient, so that the rest of the block builds no graph."""
        if output.requires_grad:
            output.backward(self._gradient(output).view_as(output))
        return output.detach()

    def _keep_routing(self, container: str, _: Any, inputs: tuple[Tensor, ...]) -> None:
        kept = (tensor.detach() for tensor in inputs[:3])
        self._routed.setdefault(container, []).append((*kept, self._weights(container, inputs[0])))

    @property
    def _first_token(self) -> int:
        return self._span.start * self._length

    def _summed(self, total: Tensor | None, x: Tensor, weights: Tensor, first: int) -> Tensor:
        """Add the tokens `x`, numbered from `first`. Summing only the lower panels saves nearly half of the work."""
        x = (x.float() * weights.sqrt()[:, None]).T
        x, width = x.contiguous() if x.is_cpu else x, len(x)  # So that no panel is copied.
        total = x.new_zeros(width, width) if total is None else total
        for panel in _panels(width):
            add_product(total[panel, : panel.stop], x[panel], x[: panel.stop].T)
        return total

    def _finished(self, total: Tensor) -> Tensor:
        for panel in _panels(len(total))[1:]:
            total[: panel.start, panel] = total[panel, : panel.start].T
        return total.to(self._device)


class HeldOutSketches(Hessians):
    """Gives for each matrix of the validation text a count sketch Z, whose Z^T Z stands for it at a part of the cost.

    These judge a rounding and are not fitted to, so each token counts by its whole effect on KL.
    """

    _split, _temper = "validation", 1.0

    @cached_property
    def _signs(self) -> Tensor:
        signs = np.random.default_rng(0).integers(0, 2, self.tokens) * 2 - 1
        return torch.tensor(signs, dtype=torch.float32, device=self._runner.device)

    def _summed(self, total: Tensor | None, x: Tensor, weights: Tensor, first: int) -> Tensor:
        x = x.float() * (weights.sqrt() * self._signs[first : first + len(x)])[:, None]
        x = pad(x, (0, 0, first % _SKETCH_ROWS, -(first + len(x)) % _SKETCH_ROWS))
        folded = x.unflatten(0, (-1, _SKETCH_ROWS)).sum(0)
        return folded if total is None else total.add_(folded)

    def _finished(self, total: Tensor) -> Tensor:
        return total.to(self._device)


def _panels(width: int) -> list[slice]:
    step = max(_PANEL, -(-width // 8))
    return [slice(start, start + step) for start in range(0, width, step)]
