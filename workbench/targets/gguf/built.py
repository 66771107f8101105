"""The template of a model whose family we know, as llama.cpp's converter would write it."""

from dataclasses import replace

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import is_tower
from workbench.errors import WorkbenchError
from workbench.targets.codec import Origin
from workbench.targets.gguf import metadata
from workbench.targets.gguf.fields import header_fields
from workbench.targets.gguf.metadata import architecture_of
from workbench.targets.gguf.names import EMBEDDING, gguf_name, package_name
from workbench.targets.gguf.settings import require_runnable
from workbench.targets.gguf.template import Entry, Part, Template, Vector, interleaved, stacked
from workbench.util.names import brief


def why_not_built(layout: Layout) -> str | None:
    if reason := metadata.why_not_built(layout):
        return reason
    unknown = [name for name, found in _names(layout).items() if found is None]
    return f"llama.cpp has no name for its {brief(unknown)}" if unknown else None


def built_template(layout: Layout, origin: Origin) -> Template:
    require_runnable(layout)
    if reason := why_not_built(layout):
        raise WorkbenchError(
            f"We cannot make the GGUF metadata of {layout.name}, since {reason}. Convert it with llama.cpp's "
            "convert_hf_to_gguf.py to a 16-bit GGUF, and pass that as --gguf-base (gguf_base=)."
        )
    fields = header_fields(layout, origin)
    return replace(family_template(layout, fields["tokenizer.ggml.tokens"].value.length), fields=fields)


def family_template(layout: Layout, tokens: int) -> Template:
    """The tensors alone. Rows of the embedding and the head past the last of the `tokens` are left out."""
    names, architecture = _names(layout), architecture_of(layout)
    layers = [layer for layer in layout.layers if layer.kind != "tower"]
    tensors, parts = stacked(layers, lambda layer: names[layer.name] or "")
    for layer in layers:
        (part,) = parts[layer.name]
        if layer.kind in ("embedding", "head") and tokens < layer.rows:
            parts[layer.name] = [Part(part.tensor, range(tokens), range(tokens))]
            tensors[part.tensor] = Entry((tokens, layer.columns))
        elif layer.role == "shared_gate_up":
            half, up = range(layer.rows // 2), part.tensor.replace("_gate_", "_up_")
            parts[layer.name] = [Part(part.tensor, half, half), Part(up, range(len(half), layer.rows), half)]
            tensors |= dict.fromkeys((part.tensor, up), Entry((len(half), layer.columns)))
        elif places := _moved_rows(layer, layout):
            parts[layer.name] = [part._replace(places=places)]
    vectors = {}
    for tensor in (tensor for tensor in layout.others if tensor.name in names):
        name, owner = names[tensor.name] or "", layout.by_name.get(layout.full_name(tensor.name).rpartition(".")[0])
        # Gemma's norms multiply by one more than their weights.
        shift = float(architecture == "gemma3" and name.endswith("norm.weight"))
        factor = metadata.query_factor(layout) if shift and ".attn_q_norm." in name else 1.0
        vectors[tensor.name] = Vector(name, owner and _moved_rows(owner, layout), shift, factor)
        tensors[name] = Entry(tensor.shape, wide=True)
    generated = metadata.rope_tensors(layout)
    tensors |= {name: Entry(values.shape, wide=True) for name, values in generated.items()}
    return Template(dict(sorted(tensors.items(), key=_reading_order)), parts, None, vectors, generated)


def _names(layout: Layout) -> dict[str, str | None]:
    """By the name of a layer, or of another tensor of the source."""
    architecture = architecture_of(layout)

    def of_layer(layer: Layer) -> str | None:
        # The package knows experts only by the names that the converter gives their stacks.
        return (
            gguf_name(layer.name)
            if layer.kind == "expert" or layer.role == "shared_gate_up"
            else package_name(f"{layer.name}.weight", layout, architecture)
        )

    others = (tensor.name for tensor in layout.others if not is_tower(tensor.name))
    names = {layer.name: of_layer(layer) for layer in layout.layers if layer.kind != "tower"}
    return names | {name: package_name(name, layout, architecture) for name in others}


def _moved_rows(layer: Layer, layout: Layout) -> tuple[int, ...] | None:
    if layer.role not in ("q", "k") or architecture_of(layout) not in metadata.LLAMA_LIKE:
        return None
    query = layout.by_name[f"{layer.name.rpartition('.')[0]}.q_proj"]
    return interleaved(layer.rows, layer.rows * layout.setting("num_attention_heads") // query.rows)


def _reading_order(item: tuple[str, Entry]) -> tuple[int, str]:
    name = item[0]
    return (int(name.split(".")[1]) if name.startswith("blk.") else -1 - (name == EMBEDDING)), name
