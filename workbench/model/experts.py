"""Routed experts as separate Linears, in place of transformers' three-dimensional tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.layout import Layer


class Expert(nn.Module):
    def __init__(self, layers: Sequence[Layer], gate: Callable[[Tensor], Tensor], bias: bool) -> None:
        """`layers` are the projections in, then the projection out."""
        super().__init__()
        self.names = [layer.name.rpartition(".")[2] for layer in layers]
        self.gate = gate
        for name, layer in zip(self.names, layers, strict=True):
            self.add_module(name, nn.Linear(layer.columns, layer.rows, bias=bias, device="meta"))

    def inner(self, hidden: Tensor) -> Tensor:
        return self.gate(torch.cat([getattr(self, name)(hidden) for name in self.names[:-1]], -1))

    def forward(self, hidden: Tensor) -> Tensor:
        return getattr(self, self.names[-1])(self.inner(hidden))


class Experts(nn.ModuleList):
    @classmethod
    def replacing(cls, stacked: Any, layers: Sequence[Layer]) -> "Experts":
        by_expert: dict[int | None, list[Layer]] = {}
        for layer in layers:
            by_expert.setdefault(layer.expert, []).append(layer)
        if hasattr(stacked, "gate_up_proj"):
            gate = getattr(stacked, "_apply_gate", None) or partial(_gated, stacked.act_fn)
        else:
            gate = stacked.act_fn
        return cls(Expert(members, gate, hasattr(stacked, "down_proj_bias")) for members in by_expert.values())

    def routes(self, chosen: Tensor, shares: Tensor) -> Iterator[tuple[Expert, Tensor, Tensor]]:
        """Each expert that has tokens, with their positions and their routing weights."""
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=len(self)).tolist()
        for expert, slots in zip(self, order.split(counts), strict=False):
            if len(slots):
                assert isinstance(expert, Expert)
                yield expert, slots // chosen.shape[-1], shares.flatten()[slots]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for expert, tokens, shares in self.routes(top_k_index, top_k_weights):
            total.index_add_(0, tokens, (expert(hidden_states[tokens]) * shares[:, None]).to(total.dtype))
        return total


class PreScaledExperts(nn.Module):
    """For Llama 4, which gives each expert every token, times a routing weight that is mostly zero."""

    def __init__(self, experts: Experts, chosen_a_token: int) -> None:
        super().__init__()
        self.experts, self._chosen_a_token = experts, chosen_a_token

    def forward(self, hidden_states: Tensor) -> Tensor:
        scaled = hidden_states.view(len(self.experts), -1, hidden_states.shape[-1])
        chosen = scaled.abs().amax(-1).topk(self._chosen_a_token, dim=0).indices.T.flatten()
        tokens = torch.arange(scaled.shape[1], device=scaled.device).repeat_interleave(self._chosen_a_token)
        outputs = self.experts(scaled[chosen, tokens], chosen[:, None], scaled.new_ones(len(chosen), 1))
        return torch.zeros_like(scaled).index_put((chosen, tokens), outputs).flatten(0, 1)


def _gated(activation: Callable[[Tensor], Tensor], gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate) * up
