"""A transformers model without weights, and which checkpoint tensor belongs in each of its places."""

from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.checkpoint.architecture import WITHOUT_RUNNING, empty_model, require_runnable
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.loader import Loader
from workbench.checkpoint.placement import LOADED, Placement, asked_placement
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError
from workbench.model.experts import Experts, PreScaledExperts
from workbench.runtime.products import Linear
from workbench.runtime.settings import Runtime

TOWERS = -1  # In place of a block's number: what only pictures need.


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
    """By the name of a parameter, but for stacked experts."""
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
