"""A transformers model without weights, and which checkpoint tensor belongs in each of its places."""

from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.checkpoint.architecture import Conversions, empty_model, require_runnable
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError
from workbench.model.experts import Experts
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
    layout, device, dtype = source.layout, runtime.device, runtime.dtype
    require_runnable(layout, runtime.trust_remote_code)
    model = empty_model(source, dtype, runtime.trust_remote_code)
    rename = Conversions(model).renamed
    modules: dict[str, nn.Module] = {}
    for container, members in layout.fused.items():
        if members[0].kind == "expert":
            path = rename(f"{container}.0.").removesuffix(".0.")
            stacked = model.get_submodule(path)
            if isinstance(getattr(stacked, "down_proj", None), nn.Parameter):
                modules[container] = Experts.replacing(stacked, members).to(dtype)
                model.set_submodule(path, modules[container])

    contents: dict[str, Layer | str] = {rename(layout.full_name(t.name)): t.name for t in layout.others}
    contents |= {rename(f"{layer.name}.weight"): layer for layer in layout.layers}
    blocks_path = rename(f"{layout.prefix}.0.").removesuffix(".0.")
    head = model.get_output_embeddings()
    slots = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        module, content = model.get_submodule(path), contents.get(name)
        # Empty rather than meta, since models take their device from their first parameter.
        place = torch.empty(0, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            place = nn.Parameter(place, requires_grad=False)
        elif content is None:
            continue
        setattr(module, attribute, place)
        if is_tower(name):
            slots += [Slot(place, tensor.shape, content, TOWERS)] if content else []
            continue
        if layout.tied and module is head and attribute == "weight":
            continue
        _require_fit(layout, name, tensor.shape, content)
        inside = name.startswith(f"{blocks_path}.")
        block = int(name[len(blocks_path) :].split(".")[1]) if inside else None
        assert content is not None
        slots.append(Slot(place, tensor.shape, content, block))
        if isinstance(content, Layer):
            modules[content.name] = module
    if layout.tied:
        head.weight = model.get_input_embeddings().weight
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return Skeleton(model.eval(), model.get_submodule(blocks_path), slots, modules)


def _require_fit(layout: Layout, name: str, shape: torch.Size, content: Layer | str | None) -> None:
    if content is None:
        raise WorkbenchError(
            f"{layout.name} has no tensor for the parameter {name}, so it cannot be run. "
            "Check that config.json belongs to these weights; `quantize` with rtn rounding needs no run."
        )
    if isinstance(content, Layer) and sorted(shape) != sorted((content.rows, content.columns)):
        raise WorkbenchError(
            f"{content.name} is {content.rows} x {content.columns} in the file and {list(shape)} by the config. "
            "Check that config.json belongs to these weights."
        )
