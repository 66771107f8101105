"""Checking a recipe, a config or a checkpoint against its target's rules."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from workbench.checkpoint.hub import names_repository, open_repository
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.opening import ModelLike, open_source, side_files_of
from workbench.checkpoint.placement import is_run, loader_if_needed
from workbench.checkpoint.recognise import build_layout
from workbench.checkpoint.repository import RECIPE_FILE, Repository
from workbench.checkpoint.tensor_files import SafetensorsFiles
from workbench.errors import TransientError, WorkbenchError, collected_notes
from workbench.evaluation.locating import is_hub_file, located
from workbench.model.model import opened
from workbench.recipe.recipe import Recipe, checkpoint_config, has_weights, is_own_format
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets import TARGETS, model_file, vllm
from workbench.targets.codec import Origin
from workbench.targets.config_format import schemes_by_key
from workbench.targets.findings import Finding, findings_by, scale_findings
from workbench.targets.layer_map import LayerMap, Resolution, Unmatched
from workbench.targets.loading import IN_VLLM, OLDEST, RUNTIMES, TRANSFORMERS, Capability
from workbench.targets.settings import packing_of
from workbench.targets.target import Target
from workbench.util.console import HtmlRepr
from workbench.util.files import PathLike, as_path
from workbench.util.options import with_shared_options


@dataclass(frozen=True, repr=False)
class Check(HtmlRepr):
    target: str
    findings: list[Finding]
    with_shapes: bool  # False: no model was at hand, so only names were checked.
    runtime: str | None = None  # The one that was asked about, if not all of the target's.

    @property
    def ok(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        scope = {"target": self.target, "runtime": self.runtime, "with_shapes": self.with_shapes}
        return scope | {"ok": self.ok, "findings": findings}

    def __repr__(self) -> str:
        only = f" in {RUNTIMES[self.runtime]}" if self.runtime else ""
        verdict = f"{'Passes' if self.ok else 'Breaks'} the rules of {self.target}{only}."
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
            are checked unless the recipe holds the shapes. A checkpoint needs none, and must match one that is given.
        runtime: "transformers" or "vllm", to check for that runtime alone. By default the check is for both, even if
            `path` was written for one, so a checkpoint for transformers alone fails it.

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
        place = cast("Path", located(path)) if is_hub_file(path) else place
        found = open_repository(path) if names_repository(path) else None
        if whole := model_file(found.folder if found else place):
            target, file = whole
            target.with_capability(capability or OLDEST).for_runtime(runtime)  # Refuses both.
            source = None if model is None else open_source(model)
            origin = None if source is None else Origin(source, side_files_of(source, tokenizer))
            return _held_to(Check(target.name, target.codec.file_findings(file, origin), True), file, model, tokenizer)
        if found and has_weights(found):
            if is_own_format(found):
                checked = _check_checkpoint(found, model, tensor_parallel, capability, runtime)
            else:
                checked = _check_foreign(found)
            at_hand = not any(found.is_remote(file) for file in found.files if file.endswith(".safetensors"))
            return _held_to(checked, found.folder, model, tokenizer) if at_hand else checked
        for name in {own.codec.container.file_name or "" for own in TARGETS.values()} & {
            *(found.files if found else ())
        }:
            # A check downloads no weights.
            problem = "it is still on the Hub, so only its recipe was checked."
            unseen.append(Finding("warning", name, problem, "Download it, and check the file."))
    recipe = Recipe.load(path)
    recipe.configured_target.require_written()
    asked = replace(recipe, runtime=None).changed(
        tensor_parallel=tensor_parallel, capability=capability, runtime=runtime
    )
    target, layout = asked.configured_target, recipe.layout_for(model)
    if layout is None:
        return Check(target.name, _by_names(recipe, target) + unseen, False, asked.runtime)
    layout = recipe.as_written(layout)
    return Check(target.name, _by_shapes(asked, target, layout, recipe.resolved(layout)) + unseen, True, asked.runtime)


def _held_to(checked: Check, place: Path, model: ModelLike | None, tokenizer: Any) -> Check:
    """Add what would keep `evaluate` and `compare` from opening a checkpoint of this model. Nothing is downloaded."""
    if model is None or not checked.ok:
        return checked
    from workbench.evaluation.opening import open_checkpoint

    with opened(model, tokenizer, Runtime.of("cpu")) as source, collected_notes():
        try:
            if not source.source.unfetched:
                open_checkpoint(place, source)
        except TransientError:
            raise
        except WorkbenchError as error:
            return replace(checked, findings=[*checked.findings, Finding("error", "the checkpoint", str(error), "")])
    return checked


def _check_foreign(checkpoint: Repository) -> Check:
    """Check a format that we do not write, such as GPTQ or AWQ, by the tensors that transformers needs of it."""
    files, findings = SafetensorsFiles(checkpoint), []
    try:
        name = packing_of(checkpoint).name
    except WorkbenchError as error:
        name = str(checkpoint.config["quantization_config"].get("quant_method"))
        findings.append(Finding("warning", "the format", str(error), "Only its names and scales were checked."))
    modules = {tensor.rpartition(".")[0] for tensor in files.tensors}
    from workbench.checkpoint.loader import loader_of

    if loader := loader_of({key: x for key, x in checkpoint.config.items() if key != "quantization_config"}):
        landings = [loader.landing(name) for name in (*files.tensors, *(f"{module}.weight" for module in modules))]
        made = tuple(target for landing in landings if landing.rule for target in landing.rule.target_patterns)
        absent = loader.shapes.keys() - {landing.parameter for landing in landings}
        needed = (name for name in sorted(absent) if not (loader.is_optional(name) or name.endswith(made)))
        reasons = dict.fromkeys(needed, "transformers needs this tensor, and the checkpoint lacks it")
        findings += findings_by("error", reasons, "Download or write the checkpoint again.")
    partners = {module: _missing_partner(module, files.tensors) for module in sorted(modules)}
    findings += findings_by("error", partners, "Download or write the checkpoint again.")
    return Check(name, findings + scale_findings(files), True)


def _missing_partner(module: str, tensors: Collection[str]) -> str | None:
    absent = [leaf for leaf in ("scales", "qzeros") if f"{module}.{leaf}" not in tensors]
    return f"its qweight has no {absent[0]}" if absent and f"{module}.qweight" in tensors else None


def _by_names(recipe: Recipe, target: Target) -> list[Finding]:
    layer_map = recipe.layer_map
    imported = layer_map.matching == target.name
    if not (imported or layer_map.is_explicit):
        raise WorkbenchError("This recipe has patterns, which need the model's names. Pass --model (model=).")
    findings = _config_findings(target, layer_map, None) + target.rules.name_findings(layer_map)
    if not target.rules.fuses or target.rules.runtime == TRANSFORMERS:
        return findings
    lookup = target.config.lookup(layer_map) if imported else layer_map.entries.get
    named = vllm.with_partners(key for key in layer_map.entries if re.fullmatch(r"\w+(\.\w+)+", key))
    return findings + vllm.fused_findings({name: lookup(name) or layer_map.default for name in named})


def _by_shapes(
    recipe: Recipe, target: Target, layout: Layout, resolution: Resolution, written: bool = False
) -> list[Finding]:
    schemes, (notes, mistake) = resolution
    rules, imported, gpus = target.rules, recipe.layer_map.matching == target.name, recipe.tensor_parallel
    replacement = None if rules.runtime == IN_VLLM else rules.replacement
    findings = _config_findings(target, recipe.layer_map if imported else LayerMap.explicit(layout, schemes), layout)
    findings += [Finding("warning", "the keys", note, "") for note in notes]
    if mistake:
        findings.append(Finding("error", "the keys", str(mistake), ""))
    if reason := rules.why_model_unsupported(layout):
        # Another tool may write a model that we cannot, but not one that the runtime is known to get wrong.
        certain = not imported or (rules.runtime != IN_VLLM and rules.why_model_wrong(layout))
        findings.append(Finding("error" if certain else "warning", "the model", reason, ""))
    if rules.runtime != IN_VLLM and (reason := rules.why_only_vllm(schemes, layout)):
        wrong = rules.runtime or rules.why_misread(schemes, layout)
        findings.append(Finding("error" if wrong else "warning", "the model", reason, _alone(IN_VLLM, target)))

    def why_not(layer: Layer) -> str | None:
        if rules.runtime == TRANSFORMERS:
            reason = vllm.why_not_runnable(layer, schemes[layer.name])
        else:
            reason = rules.why_not_runnable(layer, schemes[layer.name], layout, gpus)
        return reason or (replacement.why_kept(layer, layout) if replacement else None)

    reasons = {layer.name: why_not(layer) for layer in layout.layers if schemes[layer.name].quantized}
    remedy = "Choose a scheme that fits, or 16 bits: `workbench export --repair` does."
    findings += findings_by("error", reasons, remedy)
    if rules.runtime == TRANSFORMERS:
        return findings
    if reason := rules.why_not_in_vllm(layout, written):
        findings.append(Finding("error", "the model", reason, f"Do not serve it. {_alone(TRANSFORMERS, target)}"))
    findings += rules.key_findings(recipe.layer_map, layout, schemes) if imported else []
    findings += vllm.fused_findings(schemes) if rules.fuses else _stack_findings(target, schemes, layout)
    return findings + rules.kernel_findings(schemes, layout, gpus)


def _alone(runtime: str, target: Target) -> str:
    """Return how to check a file that suits one runtime, unless a runtime was named."""
    offered = runtime in target.rules.runtimes and not target.rules.runtime
    return f"--runtime {runtime} checks it for {RUNTIMES[runtime]} alone." if offered else ""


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


def _check_checkpoint(
    checkpoint: Repository,
    model: ModelLike | None,
    gpus: int | None,
    capability: Capability | None,
    runtime: str | None,
) -> Check:
    config = checkpoint_config(checkpoint)
    recipe, recorded = Recipe.from_json(config, checkpoint.name), _recorded(checkpoint)
    if capability is None and recorded and recorded.target == recipe.target:
        capability = recorded.capability  # It is held to the GPUs that it was written for.
    recipe = recipe.changed(tensor_parallel=gpus, capability=capability, runtime=runtime)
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
    findings = _by_shapes(recipe, target, layout, Resolution(schemes, unmatched), written=True)
    findings += mismatches(layout, schemes, held) + scale_findings(files) + _source_findings(layout, model)
    # Tensors that were converted for transformers no longer show that vLLM expects another form.
    for_transformers = recorded and recorded.runtime == TRANSFORMERS and recipe.runtime != TRANSFORMERS
    if for_transformers and not target.rules.why_not_in_vllm(layout, written=True):
        remedy = f"Do not serve it with vLLM. {_alone(TRANSFORMERS, target)}"
        findings.append(Finding("error", "the model", "it was written for transformers alone.", remedy))
    # vLLM needs the same tensors, so only a model that transformers cannot load at all is spared the comparison.
    replacement = target.rules.replacement
    if replacement and not (recipe.runtime == IN_VLLM and target.rules.why_model_unsupported(layout)):
        findings += replacement.findings(layout, recipe.layer_map, plain, stored)
    return Check(target.name, findings + target.decoder.tensor_findings(files, layout, schemes), True, recipe.runtime)


def _source_findings(layout: Layout, model: ModelLike | None) -> list[Finding]:
    """Hold a checkpoint to the model that was named with it."""
    if model is None:
        return []
    source = open_source(model).layout
    held, wanted = (sum(x.weights for x in one.layers if x.in_decoder and is_run(one, x)) for one in (layout, source))
    problem = f"its blocks have {held:,} weights in Linears, and those of {source.name} have {wanted:,}."
    return [] if held == wanted else [Finding("error", "the model", problem, "Give its own model, or no --model.")]


def _recorded(checkpoint: Repository) -> Recipe | None:
    try:
        return Recipe.load(checkpoint.fetch(RECIPE_FILE)) if RECIPE_FILE in checkpoint.files else None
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
