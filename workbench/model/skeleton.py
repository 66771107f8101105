"""A transformers model without weights, and which checkpoint tensor belongs in each of its places."""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.architecture import WITHOUT_RUNNING, empty_model, require_runnable
from workbench.checkpoint.attention import CacheScales
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.loader import Loader
from workbench.checkpoint.placement import LOADED, Placement, asked_placement
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError
from workbench.runtime.devices import Linear
from workbench.runtime.settings import Runtime
from workbench.schemes.floats import nearest_e4m3
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error
from workbench.targets.weights import Weights

# Routed experts as separate Linears, in place of transformers' three-dimensional tensors.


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
    """These are the experts for Llama 4, which gives each expert every token, times a routing weight that is mostly
    zero.
    """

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


TOWERS = -1  # In place of a block's number: what only images need.


class Slot(NamedTuple):
    """A parameter or buffer of the model, and what fills it: a layer, or a source tensor's name."""

    tensor: torch.Tensor
    shape: torch.Size
    content: Layer | str
    block: int | None


class Skeleton(NamedTuple):
    model: Any
    blocks: nn.ModuleList
    slots: list[Slot]
    modules: dict[str, nn.Module]  # By the name of a layer or of an expert container.


def build_skeleton(source: WeightSource, runtime: Runtime) -> Skeleton:
    layout, device = source.layout, runtime.device
    require_runnable(layout, runtime.trust_remote_code)
    known = asked_placement(layout)
    model = empty_model(source, runtime.dtype, runtime.trust_remote_code)
    by_own_code = runtime.trust_remote_code and "auto_map" in layout.config
    placement = (None if by_own_code else known) or Placement(layout, Loader(model))
    contents = _contents(layout, placement)
    modules = _split_experts(model, layout, placement, contents, runtime.dtype)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    slots = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        module, own = model.get_submodule(path), contents.get(name)
        content = own or contents.get(model.all_tied_weights_keys.get(name, ""))
        # Empty rather than meta, since models take their device from their first parameter.
        place = torch.empty(0, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            place = nn.Parameter(place, requires_grad=False)
        elif content is None:
            continue
        setattr(module, attribute, place)
        inside = name.startswith(f"{placement.prefix}.")
        if is_tower(name) and not (inside and content):
            slots += [Slot(place, tensor.shape, content, TOWERS)] if content else []
        elif not (layout.tied and module is head and attribute == "weight"):
            _require_fit(layout, name, tensor.shape, content)
            assert content is not None
            block = int(name[len(placement.prefix) :].split(".")[1]) if inside else None
            slots.append(Slot(place, tensor.shape, content, block))
            if isinstance(own, Layer):
                modules[own.name] = module
    if layout.tied:
        head.weight = embedding.weight
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return Skeleton(model.eval(), model.get_submodule(placement.prefix), slots, modules)


def _contents(layout: Layout, placement: Placement) -> dict[str, Layer | str]:
    """Return the source's tensors by the name of a parameter, but for stacked experts."""
    landing = placement.loader.landing
    contents: dict[str, Layer | str] = {landing(tensor.name).parameter: tensor.name for tensor in layout.others}
    contents |= {name.removesuffix(LOADED): name for name in placement.rearranged}
    dense = (layer for layer in layout.layers if layer.fused not in placement.containers)
    return contents | {landing(layer.tensor).parameter: layer for layer in dense}


def _split_experts(
    model: Any, layout: Layout, placement: Placement, contents: dict[str, Layer | str], dtype: torch.dtype
) -> dict[str, nn.Module]:
    """Put separate Linears in the place of each stack of experts, and add them to `contents`."""
    biases, containers = {layout.full_name(tensor.name): tensor.name for tensor in layout.others}, {}
    for container, path in placement.containers.items():
        stacked, members = model.get_submodule(path), layout.fused[container]
        pre_scaled = type(stacked).__name__ == "Llama4TextExperts"
        # transformers marks the experts that have its common interface. Its later releases say which go beyond it.
        if not (pre_scaled or hasattr(stacked, "is_transposed")) or getattr(stacked, "has_post_expert_norm", False):
            raise WorkbenchError(
                f"The experts of {layout.model_type} do more than a gated MLP does, and we cannot measure them. "
                f"{WITHOUT_RUNNING}"
            )
        containers[container] = experts = Experts.replacing(stacked, members).to(dtype)
        if len(experts) != len(stacked.down_proj):
            raise WorkbenchError(
                f"{container} has {len(experts)} experts in the file and {len(stacked.down_proj)} by the config. "
                "Check that config.json belongs to these weights."
            )
        model.set_submodule(
            path, PreScaledExperts(experts, layout.setting("num_experts_per_tok") or 1) if pre_scaled else experts
        )
        for layer in members:
            linear = f"{path}{'.experts' * pre_scaled}.{layer.expert}.{layer.name.rpartition('.')[2]}"
            contents[f"{linear}.weight"] = layer
            if bias := biases.get(f"{layer.name}.bias"):
                contents[f"{linear}.bias"] = bias
    return dict(containers)


def _require_fit(layout: Layout, name: str, shape: torch.Size, content: Layer | str | None) -> None:
    if content is None:
        own = " It ships its own code: if you trust that, pass --trust-remote-code." * ("auto_map" in layout.config)
        raise WorkbenchError(
            f"{layout.name} has no tensor for the parameter {name}, so it cannot be run. "
            f"Check that config.json belongs to these weights, and that the model has a language-model head.{own}"
        )
    if isinstance(content, Layer) and sorted(shape) != sorted((content.rows, content.columns)):
        raise WorkbenchError(
            f"{content.name} is {content.rows} x {content.columns} in the file and {list(shape)} by the config. "
            "Check that config.json belongs to these weights."
        )


# Getting at a block's keys and values as its cache would hold them, after the rotary embedding.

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


# Filling a skeleton with weights, a block at a time.

OUTSIDE = (None, TOWERS)  # In place of a block's number: the embeddings, norm and head, and the towers.


class Slots:
    def __init__(self, skeleton: Skeleton, tied: bool) -> None:
        self._skeleton, self._tied = skeleton, tied
        self._slots: dict[int | None, list[Slot]] = {b: [] for b in (*OUTSIDE, *range(len(skeleton.blocks)))}
        for slot in skeleton.slots:
            self._slots[slot.block].append(slot)
        self._places = {slot.content: slot.tensor for slot in skeleton.slots if isinstance(slot.content, Layer)}
        self._tags: dict[int, Hashable] = {}  # By the id of a place, since tied places have one content.
        self._input_hooks: dict[Layer, RemovableHandle] = {}
        self._cache_hooks: dict[int, RemovableHandle] = {}
        self._lent: dict[object, Tensor] | None = None
        self.loaded: dict[int | None, Weights | None] = {}  # With whose weights, once all are in place.

    def load(self, block: int | None, weights: Weights) -> None:
        """Load a block's weights. Only what differs from the weights in place is read."""
        self.loaded[block] = None
        for slot in self._slots[block]:
            place, tag = slot.tensor, weights.tag(slot.content)
            if id(place) in self._tags and self._tags[id(place)] == tag:
                continue
            self._empty(place)
            if self._lent is None or block in OUTSIDE:
                place.data = self._value(slot, weights)
            else:
                name = slot.content.name if isinstance(slot.content, Layer) else slot.content
                if (kind := (re.sub(r"\d+", "", name), slot.shape, place.dtype)) not in self._lent:
                    self._lent[kind] = self._value(slot, weights)
                place.data = self._lent[kind]
            self._tags[id(place)] = tag
        if block is None and self._tied:
            self._tie(weights.own_head())
        if block is not None and block != TOWERS:
            self._round_cache(block, weights)
        self.loaded[block] = weights

    def unload(self, blocks: Collection[int | None]) -> None:
        for block in list(blocks):
            del self.loaded[block]
            for slot in self._slots[block]:
                self._empty(slot.tensor)

    def unload_blocks(self, but: int | None = None) -> None:
        self.unload(self.loaded.keys() - {*OUTSIDE, but})

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Blocks borrow the weights of the first like one. That shows how the model runs, without reading all of it."""
        self._lent = {}
        try:
            yield
        finally:
            self._lent = None
            self.unload_blocks()

    def source_weight(self, layer: Layer) -> Tensor | None:
        """[rows, columns], if the source's is in place."""
        place = self._places.get(layer)
        if place is None or self._tags.get(id(place), True) is not None or place.ndim != 2:
            return None
        return place.detach().T if layer.transposed else place.detach()

    def _empty(self, place: Tensor) -> None:
        place.data = place.new_empty(0)
        self._tags.pop(id(place), None)

    def _value(self, slot: Slot, weights: Weights) -> Tensor:
        place, shape, content, _ = slot
        if isinstance(content, Layer):
            value = weights.layer(content)
            value = value.T if content.transposed else value
            self._round_inputs(content, weights.input_grid(content))
        else:
            value = weights.tensor(content)
        if value.numel() != shape.numel():
            raise WorkbenchError(f"{content} does not have the shape {list(shape)} that config.json gives it.")
        return value.to(place.device, place.dtype).reshape(shape).contiguous()

    def _tie(self, own_head: Tensor | None) -> None:
        model = self._skeleton.model
        tied = model.get_input_embeddings().weight
        head = tied if own_head is None else torch.nn.Parameter(own_head.to(tied), requires_grad=False)
        model.get_output_embeddings().weight = head

    def _round_cache(self, block: int, weights: Weights) -> None:
        if earlier := self._cache_hooks.pop(block, None):
            earlier.remove()
        if scales := weights.cache_scales(block):
            self._cache_hooks[block] = rounding_cache(self._skeleton.blocks[block], scales)

    def _round_inputs(self, layer: Layer, grid: Grid | None) -> None:
        if earlier := self._input_hooks.pop(layer, None):
            earlier.remove()
        if grid and (module := self._skeleton.modules.get(layer.name)):
            self._input_hooks[layer] = module.register_forward_pre_hook(partial(_on_grid, grid))


def _on_grid(grid: Grid, _: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    x = inputs[0].float()
    return rtn_error(x, grid).add_(x).to(inputs[0].dtype)


def whole_model(source: WeightSource, runtime: Runtime, weights: Weights) -> Any:
    """Return a transformers model with all of these weights in place, in memory that it shares with nothing."""
    skeleton = build_skeleton(source, runtime)
    slots = Slots(skeleton, source.layout.tied)
    for block in (*OUTSIDE, *range(len(skeleton.blocks))):
        slots.load(block, weights)
    for tensor in (*skeleton.model.parameters(), *skeleton.model.buffers()):
        tensor.data = tensor.data.clone()
    return skeleton.model
