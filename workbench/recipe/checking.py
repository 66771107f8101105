"""Checking a recipe, a config or a checkpoint against its target's rules."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.opening import ModelLike
from workbench.checkpoint.placement import loader_if_needed
from workbench.checkpoint.places import names_repository, open_repository
from workbench.checkpoint.recognise import build_layout
from workbench.checkpoint.repository import RECIPE_FILE, Repository
from workbench.errors import WorkbenchError
from workbench.recipe.checkpoint_config import checkpoint_config, has_weights
from workbench.recipe.recipe import Recipe
from workbench.recipe.scales import scale_findings
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import vllm
from workbench.targets.capability import Capability
from workbench.targets.config_format import schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.gguf import GGUF
from workbench.targets.gguf.finding import FILE, find_gguf
from workbench.targets.layer_map import LayerMap, Resolution, Unmatched
from workbench.targets.target import Target
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, as_path
from workbench.util.html_repr import HtmlRepr


@dataclass(frozen=True, repr=False)
class Check(HtmlRepr):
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


@with_shared_options
def check(
    path: Recipe | PathLike | Mapping[str, Any],
    *,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    tensor_parallel: int | None = None,
    capability: Capability | None = None,
    runtime: str | None = None,
) -> Check:
    """List what will fail in the target's runtime, with remedies.

    Args:
        path: A recipe, another tool's config, the folder or Hub id of a checkpoint, or a GGUF file.
        model: The model that a recipe or config is for, in any form that `analyze` takes. Without it, only names
            are checked unless the recipe holds the shapes.

    Returns:
        A result with `.ok` and `.findings`. Faults in the recipe or checkpoint are findings, not errors.

    Raises:
        WorkbenchError: If `path` cannot be read, or has patterns and no model is given.

    Example:
        >>> wb.check(checkpoint).ok
        True
    """
    unseen = []
    if not isinstance(path, Recipe | Mapping):
        place = as_path(path, "a recipe, a config or a checkpoint's folder")
        found = open_repository(path) if names_repository(path) else None
        if gguf_file := find_gguf(found.folder if found else place):
            from workbench.targets.gguf.checking import file_findings

            return Check(GGUF.name, file_findings(gguf_file), True)
        if found and has_weights(found):
            return _check_checkpoint(found, tensor_parallel, capability)
        if found and FILE in found.files:  # A check downloads no weights.
            problem = "it is still on the Hub, so only its recipe was checked."
            unseen.append(Finding("warning", FILE, problem, "Download it, and check the file."))
    recipe = Recipe.load(path)
    on_gpus = recipe.changed(tensor_parallel=tensor_parallel, capability=capability)
    target, layout = on_gpus.configured_target, recipe.layout_for(model)
    if layout is None:
        return Check(target.name, _by_names(recipe, target) + unseen, False)
    layout = recipe.as_written(layout)
    return Check(target.name, _by_shapes(on_gpus, target, layout, recipe.resolved(layout)) + unseen, True)


def _by_names(recipe: Recipe, target: Target) -> list[Finding]:
    layer_map = recipe.layer_map
    imported = layer_map.matching == target.name
    if not (imported or layer_map.is_explicit):
        raise WorkbenchError("This recipe has patterns, which need the model's names. Pass --model (model=).")
    findings = _config_findings(target, layer_map, None) + target.rules.name_findings(layer_map)
    if not target.rules.fuses:
        return findings
    lookup = target.config.lookup(layer_map) if imported else layer_map.entries.get
    named = vllm.with_partners(key for key in layer_map.entries if re.fullmatch(r"\w+(\.\w+)+", key))
    return findings + vllm.fused_findings({name: lookup(name) or layer_map.default for name in named})


def _by_shapes(recipe: Recipe, target: Target, layout: Layout, resolution: Resolution) -> list[Finding]:
    schemes, (notes, mistake) = resolution
    imported = recipe.layer_map.matching == target.name
    findings = _config_findings(target, recipe.layer_map if imported else LayerMap.explicit(layout, schemes), layout)
    if imported:
        findings += target.rules.key_findings(recipe.layer_map, layout, schemes)
    findings += [Finding("warning", "the keys", note, "") for note in notes]
    if mistake:
        findings.append(Finding("error", "the keys", str(mistake), ""))
    if reason := target.rules.why_model_unsupported(layout):
        findings.append(Finding("warning" if imported else "error", "the model", reason, ""))
    if reason := target.rules.why_only_vllm(schemes, layout):
        findings.append(Finding("warning", "the model", reason, ""))
    replacement = target.rules.replacement
    reasons = {
        layer.name: target.rules.why_not_runnable(layer, schemes[layer.name], layout, recipe.tensor_parallel)
        or (replacement.why_kept(layer, layout) if replacement else None)
        for layer in layout.layers
        if schemes[layer.name].quantized
    }
    findings += findings_by(
        "error", reasons, "Choose a scheme that fits, or 16 bits: `workbench export --repair` does."
    )
    findings += vllm.fused_findings(schemes) if target.rules.fuses else _stack_findings(target, schemes, layout)
    return findings + target.rules.kernel_findings(schemes, layout, recipe.tensor_parallel)


def _config_findings(target: Target, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
    advice = target.rules.advice(set(schemes_by_key(layer_map).values()), layout)
    return target.config.config_findings(layer_map, layout) + [
        Finding("warning", "the model", note, "") for note in advice
    ]


def _stack_findings(target: Target, schemes: Mapping[str, Scheme], layout: Layout) -> list[Finding]:
    uneven = {
        name: "these experts are one tensor, and have different schemes"
        for name, layers in target.rules.decisions(layout).items()
        if len({schemes[layer.name] for layer in layers}) > 1
    }
    return findings_by("error", uneven, "Give them one scheme: `workbench export --repair` widens them.")


def _check_checkpoint(checkpoint: Repository, tensor_parallel: int | None, capability: Capability | None) -> Check:
    config = checkpoint_config(checkpoint)
    if capability is None and RECIPE_FILE in checkpoint.files:  # It is held to the GPUs that it was written for.
        capability = _recorded_capability(checkpoint)
    recipe = Recipe.from_json(config, checkpoint.name).changed(tensor_parallel=tensor_parallel, capability=capability)
    target = recipe.configured_target
    files = target.codec.container.open(checkpoint)
    recipe = recipe.completed(files)
    plain, stored = target.decoder.unpacked(config, files.tensors)
    loader = loader_if_needed(checkpoint.name, checkpoint.config, [tensor.name for tensor in plain])
    layout = build_layout(checkpoint.name, checkpoint.config, plain, loader)
    schemes, (notes, mistake) = recipe.resolved(layout)
    # Loaders skip a key that names nothing. If a layer misses it, the tensors show that.
    unmatched = Unmatched([*notes, *map(str, filter(None, [mistake]))])
    held = {layout.full_name(name): scheme for name, scheme in stored.items()}
    findings = _by_shapes(recipe, target, layout, Resolution(schemes, unmatched)) + mismatches(layout, schemes, held)
    findings += scale_findings(files)
    if replacement := target.rules.replacement:
        findings += replacement.findings(layout, recipe.layer_map, plain, stored)
    return Check(target.name, findings + target.decoder.tensor_findings(files, layout, schemes), True)


def _recorded_capability(checkpoint: Repository) -> float | None:
    try:
        return Recipe.load(checkpoint.fetch(RECIPE_FILE)).capability
    except WorkbenchError:  # No loader reads that file, so the check goes on, for all GPUs.
        return None


def mismatches(layout: Layout, configured: Mapping[str, Scheme], stored: Mapping[str, Scheme]) -> list[Finding]:
    """Layers whose tensors are not what the config says. Loaders fill those with garbage, silently."""
    reasons = {}
    for layer in layout.layers:
        said, found = configured.get(layer.name, FULL), stored.get(layer.name, FULL)
        if (said.bits, said.group(layer.columns)) != (found.bits, found.group(layer.columns)):
            reasons[layer.name] = f"the config says {said.label}, and the tensors are {found.label}"
    return findings_by("error", reasons, "Correct the config, or write the checkpoint again.")
