"""Where a given GGUF file keeps each of a model's layers, unless llama.cpp would run it as another model."""

from dataclasses import replace

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.reader import Reader
from workbench.errors import WorkbenchError, warn
from workbench.targets.codec import Origin
from workbench.targets.gguf.agreement import compared
from workbench.targets.gguf.built import family_template, why_not_built
from workbench.targets.gguf.checking import require_loadable
from workbench.targets.gguf.context import context_limit
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.matching import matched_template
from workbench.targets.gguf.metadata import architecture_of
from workbench.targets.gguf.names import EMBEDDING, HEAD
from workbench.targets.gguf.settings import require_runnable, require_same_settings
from workbench.targets.gguf.template import Template
from workbench.targets.gguf.tokenizing import Vocabulary
from workbench.util.names import brief

_REMEDY = "Give the model that it was made from."


def template_in(files: GgufFiles, reader: Reader, layout: Layout) -> Template:
    """A family that we know is read by llama.cpp's rules for it, so rows in a wrong order show in the KL."""
    require_loadable(files)
    require_runnable(layout, files.architecture)
    fuses = any("_gate_up_exps" in name for name in files.listed)  # An option of the converter.
    if fuses or why_not_built(layout) or files.architecture != architecture_of(layout):
        template = matched_template(files, reader, layout, _REMEDY)
    else:
        template = _in_family(files, layout, files.listed[EMBEDDING].shape[0])
    require_same_settings(files, layout, _REMEDY)
    limit = context_limit(layout, files.architecture, files.settings)
    if limit and files.settings.get("context_length") != limit.tokens:
        warn(f"The KL of {files.path.name} holds only within a context of {limit.tokens:,} tokens: {limit.reason}.")
    return template


def require_same_tokens(files: GgufFiles, origin: Origin) -> None:
    """Our KL is that of the weights on the source's tokens, so it says nothing of a file that loses some."""
    lost, others = compared(Vocabulary.of(files.fields), origin)
    if lost:
        raise WorkbenchError(f"{files.path} has another tokenizer than {origin.source.name}: {lost}. {_REMEDY}")
    if others:
        warn(f"The KL of {files.path.name} is measured on the source's tokens, and omits that {'; '.join(others)}.")


def _in_family(files: GgufFiles, layout: Layout, tokens: int) -> Template:
    template = family_template(layout, tokens)
    tensors, parts = dict(template.tensors), dict(template.parts)
    if layout.tied and HEAD in files.listed:  # Some publishers untie the head, to give it another type.
        embedding = next(layer.name for layer in layout.layers if layer.is_input_embedding)
        tensors[HEAD] = tensors[EMBEDDING]
        parts[embedding] = [*parts[embedding], parts[embedding][0]._replace(tensor=HEAD)]
    for name, entry in tensors.items():
        if name not in files.listed or _squeezed(files.listed[name].shape) != _squeezed(entry.shape):
            raise WorkbenchError(
                f"{files.path} is not a quantization of {layout.name}: it has no {name} of shape {list(entry.shape)}. "
                f"{_REMEDY}"
            )
    if unread := files.listed.keys() - tensors.keys():
        raise WorkbenchError(
            f"{files.path} holds {brief(sorted(unread))}, which {layout.name} does not have, so a KL from us would not "
            f"be its own. {_REMEDY}"
        )
    return replace(template, tensors=tensors, parts=parts, fields=files.fields)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama-quantize drops leading axes of one."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
