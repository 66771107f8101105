"""Where a given GGUF file keeps each of a model's layers, unless llama.cpp would run it as another model."""

import math
from dataclasses import replace
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.reader import Reader
from workbench.errors import WorkbenchError
from workbench.targets.gguf.built import architecture_of, family_template, fields_of, why_not_built
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.matching import matched_template
from workbench.targets.gguf.metadata import add_hyperparameters
from workbench.targets.gguf.names import EMBEDDING, HEAD
from workbench.targets.gguf.template import Template
from workbench.util.names import brief

# They bound the context, or repeat what shapes say.
_WITHOUT_EFFECT = (".context_length", ".vocab_size", ".finetuned")


def template_in(files: GgufFiles, reader: Reader, layout: Layout) -> Template:
    """A family that we know is read by llama.cpp's rules for it, so rows in a wrong order show in the KL."""
    if why_not_built(layout) or files.architecture != architecture_of(layout):
        return matched_template(files, reader, layout)
    template = family_template(layout, files.listed[EMBEDDING].shape[0])
    tensors, parts = dict(template.tensors), dict(template.parts)
    if layout.tied and HEAD in files.listed:  # Some publishers untie the head, to give it another type.
        embedding = next(layer.name for layer in layout.layers if layer.is_input_embedding)
        tensors[HEAD], parts[embedding] = (
            tensors[EMBEDDING],
            [*parts[embedding], parts[embedding][0]._replace(tensor=HEAD)],
        )
    if tensors.keys() != files.listed.keys() and any("_gate_up_exps" in name for name in files.listed):
        return matched_template(files, reader, layout)
    for name, entry in tensors.items():
        if name not in files.listed or _squeezed(files.listed[name].shape) != _squeezed(entry.shape):
            raise WorkbenchError(
                f"{files.path} is not a quantization of {layout.name}: it has no {name} of shape {list(entry.shape)}. "
                "Give the model that it was made from."
            )
    if unread := files.listed.keys() - tensors.keys():
        raise WorkbenchError(
            f"{files.path} holds {brief(sorted(unread))}, which {layout.name} does not have, so a KL from us would not "
            "be its own. Give the model that it was made from."
        )
    changed = [
        name
        for name, own in template.generated.items()
        if not math.isclose(abs(files.values(name).numpy() / own - 1).max(), 0, abs_tol=1e-3)
    ]
    if changed := changed + _changed_settings(files, layout):
        raise WorkbenchError(
            f"The settings of {files.path} differ from those of {layout.name} in {', '.join(changed[:4])}. We run its "
            "weights under the source's config, so give a source that has the same."
        )
    return replace(template, tensors=tensors, parts=parts, fields=files.fields)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama-quantize drops leading axes of one."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _changed_settings(files: GgufFiles, layout: Layout) -> list[str]:
    """Converters differ in which defaults they spell out, so a key that only one side has counts only for rope."""
    ours = fields_of(layout, lambda writer: add_hyperparameters(writer, layout))
    values: list[dict[str, Any]] = [{key: field.value for key, field in own.items()} for own in (ours, files.fields)]
    scaling = f"{files.architecture}.rope.scaling"
    for own in values:
        own[f"{scaling}.factor"] = 1.0 if own.get(f"{scaling}.type") == "none" else own.get(f"{scaling}.factor", 1.0)

    def differ(one: Any, other: Any) -> bool:
        numbers = isinstance(one, int | float) and isinstance(other, int | float)
        return not math.isclose(one, other, rel_tol=1e-5) if numbers else type(one) is type(other) and one != other

    shared = (key for key in values[0] if key in values[1] and not key.endswith(_WITHOUT_EFFECT))
    return [key for key in shared if differ(values[0][key], values[1][key])]
