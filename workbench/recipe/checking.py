"""Checking a recipe, a config or a checkpoint against its target's rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import build_layout
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.files import PathLike, as_path
from workbench.recipe.recipe import Recipe
from workbench.rich import Rich
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import target_named, target_of
from workbench.targets.base import Finding, findings_by
from workbench.targets.layer_map import LayerMap


@dataclass(frozen=True, repr=False)
class Check(Rich):
    target: str
    findings: list[Finding]
    with_shapes: bool  # False: no model was at hand, so only names were checked.

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {"target": self.target, "ok": self.ok, "with_shapes": self.with_shapes, "findings": findings}

    def __repr__(self) -> str:
        verdict = f"{'Passes' if self.ok else 'Breaks'} the rules of {self.target}."
        scope = "" if self.with_shapes else " Only names were checked: pass --model to check shapes too."
        return "\n".join([*map(str, self.findings), verdict + scope])


def check(path: Recipe | PathLike, *, model: PathLike | None = None, tensor_parallel: int | None = None) -> Check:
    """List what will fail in the runtime, with remedies. `path` is a recipe, a config or a checkpoint."""
    if not isinstance(path, Recipe) and as_path(path).is_dir():
        return _check_checkpoint(Source(as_path(path)), tensor_parallel)
    recipe = Recipe.load(path).changed(tensor_parallel=tensor_parallel)
    target, layer_map = target_named(recipe.target), recipe.layer_map
    layout = None if model is None else Source(model).layout
    if layer_map.matching != target.name:
        if layout is not None:
            layer_map = LayerMap.explicit(layout, recipe.wishes(layout))
        elif not recipe.names_every_layer:
            raise WorkbenchError("This recipe has patterns, which need the model's names. Pass --model (model=).")
    return Check(target.name, target.check(layer_map, layout, recipe.tensor_parallel), layout is not None)


def _check_checkpoint(source: Source, tensor_parallel: int | None) -> Check:
    target = target_of(source.config, source.name)
    recipe = Recipe.from_json(source.config, source.name).changed(tensor_parallel=tensor_parallel)
    plain, stored = target.unpacked(source.config, source.tensors)
    layout = build_layout(source.name, source.config, plain)
    findings = target.check(recipe.layer_map, layout, recipe.tensor_parallel)
    return Check(target.name, findings + mismatches(layout, recipe.wishes(layout), stored), True)


def mismatches(layout: Layout, stated: Mapping[str, Scheme], stored: Mapping[str, Scheme]) -> list[Finding]:
    """Layers whose tensors are not what the config says. Loaders fill those with garbage, silently."""
    reasons = {}
    for layer in layout.layers:
        said, found = stated.get(layer.name, FULL), stored.get(layer.name, FULL)
        if (said.bits, said.group(layer.columns)) != (found.bits, found.group(layer.columns)):
            reasons[layer.name] = f"the config says {said.label}, and the tensors are {found.label}"
    return findings_by("error", reasons, "Correct the config, or write the checkpoint again.")
