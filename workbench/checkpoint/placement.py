"""A layout's layers and tensors in the model that transformers builds. Importing this does not import torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.families import FUSED, is_plain_decoder
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import fused_modules
from workbench.errors import WorkbenchError, first_line

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.loader import Loader

LOADED = "@loaded"  # After a parameter's name: the tensor as the loader makes it from the file's.
_PROJECTIONS = {"expert_gate": "gate_proj", "expert_up": "up_proj", "expert_down": "down_proj"}
_NUMBER = re.compile(r"\.\d+\.")


class Rearranged(NamedTuple):
    """A parameter that the loader joins, splits or reorders from tensors of the file."""

    info: TensorInfo
    sources: tuple[str, ...]
    rule: Any


class Placement:
    def __init__(self, layout: Layout, loader: Loader) -> None:
        self._layout, self.loader = layout, loader
        self._modules: dict[str, str | None] = {}

    def module(self, layer: Layer) -> str | None:
        """Its name in memory, once experts are separate Linears. None if transformers does not build it."""
        if layer.expert is not None and layer.fused and (container := self.containers.get(layer.fused)):
            return f"{container}.{layer.expert}.{_PROJECTIONS.get(layer.role, layer.name.rpartition('.')[2])}"
        if layer.name not in self._modules:
            parameter = self.loader.landing(layer.tensor).parameter
            self._modules[layer.name] = parameter.removesuffix(".weight") if parameter in self.loader.shapes else None
        return self._modules[layer.name]

    @cached_property
    def containers(self) -> dict[str, str]:
        """Map each of our expert containers that transformers stacks to its module."""
        found = ((name, self._container(members[0])) for name, members in self._layout.fused.items())
        return {name: path for name, path in found if path}

    def _container(self, layer: Layer) -> str | None:
        """An AutoRound checkpoint's experts have their names in memory, which no converter of w1, w2 and w3 takes."""
        if (path := self.loader.experts_of(layer.tensor)) or layer.expert is None:
            return path
        path, _, projection, _ = self.loader.landing(layer.tensor).parameter.rsplit(".", 3)
        paths = (path, f"{self.loader.model.base_model_prefix}.{path}") if projection in _PROJECTIONS.values() else ()
        return next((each for each in paths if each in self.loader.experts), None)

    @cached_property
    def prefix(self) -> str:
        """The list of decoder blocks."""
        modules = (self.module(layer) for layer in self._layout.layers if layer.in_decoder)
        found = next(filter(None, (_NUMBER.search(module) for module in modules if module)), None)
        return found.string[: found.start()] if found else self._layout.prefix

    @cached_property
    def rearranged(self) -> dict[str, Rearranged]:
        import torch

        groups: dict[str, dict[str, TensorInfo]] = {}
        for tensor in self._layout.others:
            parameter, rule, _ = self.loader.landing(tensor.name)
            if rule and parameter in self.loader.shapes:
                groups.setdefault(parameter, {})[tensor.name] = tensor
        found = {}
        for group in groups.values():
            first = next(iter(group.values()))
            for name, made in self._converted(
                {n: torch.empty(t.shape, device="meta") for n, t in group.items()}
            ).items():
                info = TensorInfo(name + LOADED, first.dtype, tuple(made.shape))
                found[info.name] = Rearranged(info, tuple(group), self.loader.landing(first.name).rule)
        return found

    def made(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """One of `rearranged`, from the tensors that `read` gives."""
        sources = {source: read(source) for source in self.rearranged[name].sources}
        return self._converted(sources)[name.removesuffix(LOADED)].contiguous()

    def _converted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            return self.loader.converted(tensors)
        except Exception as error:  # Each of transformers' steps checks its shapes in its own way.
            raise WorkbenchError(
                f"transformers cannot load {next(iter(tensors))} of {self._layout.name} ({first_line(error)}). "
                "Check that config.json belongs to these weights."
            ) from error

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Map from names in memory to ours, where they differ: of the block list, containers and layers."""
        pairs = [(self.prefix, self._layout.prefix), *((path, name) for name, path in self.containers.items())]
        pairs += [(self.module(x) or x.name, x.name) for x in self._layout.layers if x.fused not in self.containers]
        return {theirs: ours for theirs, ours in pairs if theirs != ours}

    @cached_property
    def all_spellings(self) -> dict[str, str]:
        """Return the spellings with each expert's projections too."""
        experts = ((self.module(x) or x.name, x.name) for name in self.containers for x in self._layout.fused[name])
        return self.spellings | {theirs: ours for theirs, ours in experts if theirs != ours}

    @cached_property
    def unlisted(self) -> list[str]:
        """Linears in the blocks that are none of our layers, since the loader makes them from other tensors."""
        from workbench.checkpoint.loader import is_linear

        ours = {self.module(layer) for layer in self._layout.layers if layer.fused not in self.containers}
        inside = ((path, module) for path, module in self.loader.modules.items() if path.startswith(f"{self.prefix}."))
        found = [path for path, module in inside if path not in ours and is_linear(module)]
        # vLLM asks for them under the file's names.
        made = (self.rearranged.get(f"{path}.weight{LOADED}") for path in found)
        sources = (self._layout.full_name(name) for each in made if each for name in each.sources)
        return [*found, *dict.fromkeys(name.removesuffix(".weight") for name in sources if name.endswith(".weight"))]


def loader_if_needed(name: str, config: Mapping[str, Any], tensors: Collection[str]) -> Loader | None:
    if is_plain_decoder(config, tensors):
        return None
    from workbench.checkpoint.loader import loader_for

    return loader_for(name, config, tensors)


@lru_cache(maxsize=4)
def placement_of(layout: Layout) -> Placement | None:
    """Return None where transformers does not know the model, or has nothing to add to its names."""
    return None if is_plain_decoder(layout.config, _tensors(layout)) else asked_placement(layout)


@lru_cache(maxsize=4)
def asked_placement(layout: Layout) -> Placement | None:
    """Return None only where transformers does not know the model."""
    if layout.from_shapes:
        return None
    from workbench.checkpoint.loader import loader_for

    loader = loader_for(layout.name, layout.config, _tensors(layout))
    return Placement(layout, loader) if loader else None


def _tensors(layout: Layout) -> set[str]:
    return {*(layer.tensor for layer in layout.layers), *(tensor.name for tensor in layout.others), *layout.dropped}


@lru_cache(maxsize=4)
def aliases_of(layout: Layout) -> dict[str, str]:
    """Other names under which a runtime looks up our layers, containers and block list.

    transformers uses its names in memory, and vLLM mostly those of the file. vLLM also asks for every member of a fused
    module, even in a block that lacks one. An empty value stands for a Linear that stays at 16 bits.
    """
    found = _absent_members(layout) | predictor_aliases({x.name for x in layout.layers if x.kind == "extra"})
    if placement := placement_of(layout):
        found |= placement.spellings | dict.fromkeys(placement.unlisted, "")
    return {alias: name for alias, name in found.items() if alias not in layout.by_name}


def predictor_aliases(names: Collection[str]) -> dict[str, str]:
    """vLLM's multi-token predictors ask for a fused module and not for its members, and have a name for their head."""
    fused = {module: name for name, module in sorted(fused_modules(names).items()) if not module.endswith(".experts")}
    return fused | {name.replace(".shared_head.", "."): name for name in names if name.endswith(".shared_head.head")}


def _absent_members(layout: Layout) -> dict[str, str]:
    dense = [layer for layer in layout.layers if layer.kind == "linear"]
    elsewhere = {_NUMBER.sub(".", layer.name) for layer in dense}
    found: dict[str, str] = {}
    for layer in dense:
        parent, _, leaf = layer.name.rpartition(".")
        partners = (f"{parent}.{member}" for _, members in FUSED[:2] if leaf in members for member in members)
        found |= {name: layer.name for name in partners if _NUMBER.sub(".", name) in elsewhere}
    return found


def is_run(layout: Layout, content: Layer | str) -> bool:
    """Return whether the forward pass reads a layer, or another tensor of the source. A checkpoint may lack the rest.

    It reads neither a multi-token predictor nor what transformers does not build, such as the keys and values of a
    block that shares another's.
    """
    if layout.is_extra(content.name if isinstance(content, Layer) else layout.full_name(content)):
        return False
    if (placement := placement_of(layout)) is None:
        return True
    if isinstance(content, Layer):
        return placement.module(content) is not None
    return content.endswith(LOADED) or placement.loader.landing(content).parameter in placement.loader.shapes


def why_unchecked(layout: Layout) -> str | None:
    """What to tell users where no loader vouches for the names."""
    if layout.from_shapes or is_plain_decoder(layout.config, _tensors(layout)) or placement_of(layout):
        return None
    return (
        f"transformers cannot build this {layout.model_type} model from its config alone, "
        "so tensor names and config keys were not checked against a loader."
    )
