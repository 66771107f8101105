"""Which Linears a format's loader replaces in transformers, and whether a checkpoint then fills the model.

That loader reports little: a tensor under a wrong name leaves a layer random or NaN. So the same steps are taken here
on the meta device, for a planned checkpoint and for a written one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.families import first_expert, reader_in_forward
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout, full_name
from workbench.checkpoint.placement import LOADED, Placement, Rearranged, asked_placement, placement_of, why_unchecked
from workbench.checkpoint.recognise import is_tower
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap
from workbench.util.names import brief

if TYPE_CHECKING:
    from workbench.checkpoint.loader import Loader

_REMEDY = "Check that config.json belongs to these tensors, or write the checkpoint again."
_FORMATS: list[TransformersLoader] = []


class TransformersLoader(ABC):
    name: str  # Of the target.
    packed: str  # What a packed layer has in the place of `weight`.
    stays_packed = True  # False: every layer is unpacked before the first forward pass.

    def __init__(self) -> None:
        _FORMATS.append(self)

    @abstractmethod
    def why_not_replaced(self, path: str, loader: Loader) -> str | None:
        """Why the Linear at this path cannot be packed."""

    @abstractmethod
    def why_experts_not_replaced(self, layer: Layer, placement: Placement) -> str | None:
        """Why the stacked experts that this layer is one of cannot be loaded one by one."""

    @abstractmethod
    def schemes(self, layer_map: LayerMap, loader: Loader) -> Callable[[str], Scheme]:
        """What the loader takes a config to say of each Linear, by its name in memory."""

    def why_loading_fails(self, placement: Placement, layout: Layout) -> str | None:
        """Whatever is packed."""
        return None

    def converters(self, loader: Loader) -> list[Any]:
        """Those of transformers' converters that still run."""
        return loader.converters

    def fails(self, rule: Any, parameter: str, loader: Loader) -> bool:
        """Whether a converter that still runs fails on the 16-bit tensors that make this parameter."""
        return False

    def parameters(self, loader: Loader) -> Mapping[str, tuple[int, ...]]:
        """The model's, once the format has changed its modules and before any is packed."""
        return loader.shapes

    def why_kept(self, layer: Layer, layout: Layout) -> str | None:
        """Why a layer has to stay at 16 bits."""
        placement = placement_of(layout)
        if placement is None or layer.fused in placement.containers or (path := placement.module(layer)) is None:
            return None
        loader = placement.loader
        if layer.kind not in ("embedding", "head") and f"{path}.weight" in {*loader.tied, *loader.tied.values()}:
            return "transformers ties its weight to another layer's"
        if self.stays_packed and (reader := reader_in_forward(loader.modules, path)):
            return f"{reader} reads its weight directly, and a packed layer has none"
        return self.why_not_replaced(path, loader)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        if (reason := self._why_nothing_loads(layout)) is None:
            return None
        others = (other.name for other in _FORMATS if not other._why_nothing_loads(layout))
        remedy = next((f"Use the {name} target." for name in others), "No other target loads there either.")
        return f"transformers cannot load {layout.model_type} as {self.name}: {reason}. {remedy}"

    def _why_nothing_loads(self, layout: Layout) -> str | None:
        if (placement := placement_of(layout)) is None:
            return None
        experts = (layout.fused[container][0] for container in placement.containers)
        reason = next(filter(None, (self.why_experts_not_replaced(layer, placement) for layer in experts)), None)
        reason = reason or self.why_loading_fails(placement, layout)
        loader, made = placement.loader, (each.info.name.removesuffix(LOADED) for each in self._ready_made(placement))
        for name in made:
            if loader.landing_among(name, self._known(loader), self.converters(loader)) != (name, None, None):
                return f"it cannot convert {name}"
        kept = (self.why_kept(layer, layout) for layer in layout.layers if layer.in_decoder)
        if not reason and (first := next(kept, None)) and all(kept):
            return f"no layer can be packed, since {first}"
        return reason

    def module_name(self, layer: Layer, packed: bool, layout: Layout) -> str:
        """Return the name under which to write a layer: the source's own if the loader follows it, else as near to that
        as it does.
        """
        # Tens of thousands of experts are named as their block's first is.
        first = layout.by_name.get(first_expert(layer.name), layer) if layer.container else layer
        name = self._name_of(first, packed, layout)
        return name if first is layer else name.replace(".experts.0.", f".experts.{layer.expert}.")

    @lru_cache(maxsize=64)  # noqa: B019 (there is one instance for each format)
    def _name_of(self, layer: Layer, packed: bool, layout: Layout) -> str:
        placement = placement_of(layout)
        if placement is None or (path := placement.module(layer)) is None:
            return layer.name
        if f"{first_expert(path)}.weight" not in self._known(placement.loader):  # A converter stacks it.
            return layer.name
        parent, leaf = layer.name.rpartition(".")[0], path.rpartition(".")[2]
        names = (layer.name, f"{parent}.{leaf}", layout.prefix + path.removeprefix(placement.prefix))
        ending, wanted = self.packed if packed else "weight", first_expert(path)
        followed = (n for n in names if self._lands(placement.loader, f"{first_expert(n)}.{ending}") == wanted)
        return next(followed, path)

    def others(self, layout: Layout) -> Sequence[TensorInfo]:
        """The tensors of no layer. What a converter that no longer works would have made is written ready-made."""
        if (placement := placement_of(layout)) is None:
            return layout.others
        made = self._ready_made(placement)
        used = {source for each in made for source in each.sources}
        return [*(tensor for tensor in layout.others if tensor.name not in used), *(each.info for each in made)]

    def why_converted(self, layout: Layout) -> str | None:
        """Which tensors transformers needs in another form than the source's, which is the one that vLLM reads."""
        placement = placement_of(layout)
        made = [each.info.name.removesuffix(LOADED) for each in self._ready_made(placement)] if placement else []
        if not made:
            return None
        return f"vLLM expects the source's form of {brief(made)}, and under {self.name} transformers needs its own."

    def _ready_made(self, placement: Placement) -> list[Rearranged]:
        loader, running = placement.loader, self.converters(placement.loader)
        return [
            each
            for name, each in placement.rearranged.items()
            if not any(each.rule is rule for rule in running)
            or self.fails(each.rule, name.removesuffix(LOADED), loader)
        ]

    def findings(
        self, layout: Layout, layer_map: LayerMap, plain: Sequence[TensorInfo], stored: Mapping[str, Scheme]
    ) -> list[Finding]:
        """Return the findings for a checkpoint whose config is `layer_map`, and whose tensors its codec's `unpacked`
        gave.
        """
        if (placement := asked_placement(layout)) is None:
            return _unasked_findings(layout)
        loader, said = placement.loader, self.schemes(layer_map, placement.loader)
        parameters, filled, reasons = self.parameters(loader), set(), {}
        for tensor in (tensor for tensor in plain if first_expert(tensor.name) == tensor.name):
            module, _, leaf = tensor.name.rpartition(".")
            scheme = stored.get(full_name(layout.config, module), FULL) if leaf == "weight" else FULL
            parameter, rule, _ = loader.landing_among(tensor.name, self._known(loader), self.converters(loader))
            if rule and not scheme.quantized and self.fails(rule, parameter, loader):
                continue
            if rule and parameter in parameters:
                made = (name for name, each in placement.rearranged.items() if each.rule is rule)
                filled |= {parameter, *(name.removesuffix(LOADED) for name in made)}
                continue
            if scheme.quantized:
                parameter = f"{self._lands(loader, f'{module}.{self.packed}')}.weight"
            if parameter in parameters:
                filled.add(parameter)
                reasons[tensor.name] = _misfit(tensor, scheme, parameter, parameters[parameter], said)
        lacking = [name for name in parameters if name not in filled and _is_needed(name, layout, loader)]
        reasons |= dict.fromkeys(lacking, "transformers finds no tensor for this parameter, and leaves it random")
        return findings_by("error", reasons, _REMEDY) + _expert_count_findings(layout, placement)

    def _lands(self, loader: Loader, tensor: str) -> str:
        """The module that takes a tensor."""
        return loader.landing_among(tensor, self._known(loader), self.converters(loader)).parameter.rpartition(".")[0]

    @lru_cache(maxsize=4)  # noqa: B019
    def _known(self, loader: Loader) -> dict[str, Any]:
        parameters = self.parameters(loader)
        weights = (name.removesuffix("weight") for name in parameters if name.endswith(".weight"))
        return {**parameters, **dict.fromkeys((stem + self.packed for stem in weights), ())}


def _unasked_findings(layout: Layout) -> list[Finding]:
    from workbench.checkpoint.loader import why_rejected

    if not layout.from_shapes and (reason := why_rejected(layout.config)):
        return [Finding("error", "config.json", f"transformers rejects it ({reason}).", "Correct it.")]
    return [Finding("warning", "the model", reason, "") for reason in filter(None, [why_unchecked(layout)])]


def _misfit(
    tensor: TensorInfo, scheme: Scheme, parameter: str, shape: tuple[int, ...], said: Callable[[str], Scheme]
) -> str | None:
    if tensor.shape != shape and tensor.nbytes and len(shape) > 0:
        return f"it has the shape {list(tensor.shape)}, and transformers builds {list(shape)}"
    if not parameter.endswith(".weight") or len(shape) != 2:
        return None
    path = parameter.removesuffix(".weight")
    built = said(path)
    if built.bits == scheme.bits and any(built.group(size) == scheme.group(size) for size in shape):
        return None
    return f"the tensors are {scheme.label}, and transformers builds the layer as {built.label}"


def _is_needed(parameter: str, layout: Layout, loader: Loader) -> bool:
    """Text needs no tower, and a model that is saved for embeddings or rewards has no head."""
    classes = layout.config.get("architectures")
    generates = not classes or any(word in str(classes) for word in ("CausalLM", "LMHead", "ConditionalGeneration"))
    in_base = parameter.startswith(f"{loader.model.base_model_prefix}.")
    return (generates or in_base) and not is_tower(parameter) and not loader.is_optional(parameter)


def _expert_count_findings(layout: Layout, placement: Placement) -> list[Finding]:
    reasons = {}
    for container, path in placement.containers.items():
        held, built = len({x.expert for x in layout.fused[container]}), len(placement.loader.modules[path].down_proj)
        reasons[container] = f"there are {held} experts, and transformers builds {built}" if held != built else None
    return findings_by("error", reasons, _REMEDY)
