"""The template of a model whose family we know, as llama.cpp's converter would write it."""

import tempfile
from dataclasses import replace
from pathlib import Path

import gguf

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.opening import load_tokenizer, tokenizer_folder
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, warn
from workbench.targets.codec import Origin
from workbench.targets.gguf import metadata
from workbench.targets.gguf.context import context_limit
from workbench.targets.gguf.files import Field, GgufFiles, items_in, read_header, whole_number
from workbench.targets.gguf.metadata import architecture_of, require_runnable, unstated_settings
from workbench.targets.gguf.names import EMBEDDING, gguf_name, package_name
from workbench.targets.gguf.template import Entry, GgufLayout, Part, Vector, interleaved, stacked
from workbench.targets.gguf.tokenizing import PHI_3, Vocabulary
from workbench.targets.gguf.vocabulary import add_vocabulary, differences, stop_tokens
from workbench.util.names import brief

# The keys of a file that we write. They come from the model, and from a template only what llama.cpp computes with.
#
# A converter also records names, authors, licences, data sets and paths. Those are private or describe another file.

_INFILL = ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
_OF_TOKENIZER = ("remove_extra_whitespaces", "precompiled_charsmap", *(f"{role}_token_id" for role in _INFILL))
_WORDS = ("rope.scaling.type", "hidden_activation")  # The only settings whose values are text.


def header_fields(layout: Layout, origin: Origin, base: GgufFiles | None = None) -> dict[str, Field]:
    tokenizer = load_tokenizer(origin.source, origin.side_files, origin.trust_remote_code, as_text=True)
    theirs = Vocabulary.of(base.fields) if base else None
    if theirs and not theirs.tokens:
        raise WorkbenchError(f"The --gguf-base {origin.base} has no vocabulary. Convert the model with its tokenizer.")
    with tokenizer_folder(origin.source, origin.side_files) as folder, tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "metadata.gguf"
        writer = gguf.GGUFWriter(path, base.architecture if base else metadata.architecture_of(layout))
        writer.add_type(gguf.GGUFType.MODEL)
        if metadata.is_known(layout):
            metadata.add_hyperparameters(writer, layout)
        metadata.add_sampling(writer, folder)
        ours = add_vocabulary(writer, layout, folder, tokenizer, theirs)
        writer.add_name(_name(origin.source, ours))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        fields = read_header(path).fields
        if theirs:
            lost, found = differences(theirs, tokenizer, stop_tokens(folder, tokenizer))
            found += [lost] if lost else []
            if theirs.chat_template and not ours.chat_template:
                found.append("it has a chat template, and the model has none")
            if found:
                warn(f"The file gets the model's own tokenizer, since the --gguf-base differs: {'; '.join(found)}.")
    if "tekken.json" in origin.side_files and not ours.chat_template:
        warn(
            "The GGUF file has no chat template, since only mistral-common knows this model's. For chats, install "
            "that package or put a chat_template.jinja in the model's folder, and write the file again."
        )
    return fields | (_taken_over(base, layout, ours) if base else {})


def _name(source: WeightSource, vocabulary: Vocabulary) -> str:
    """Return the model's name for the header.

    Only a name on the Hub is public. llama.cpp also decides by the name whether special tokens strip white space.
    """
    name = source.name.rpartition("/")[2] if source.lineage.revision else source.layout.model_type
    if vocabulary.strips:
        return name if PHI_3.search(name) else f"{name} (Phi-3)"
    return PHI_3.sub("Phi 3", name)


def _taken_over(base: GgufFiles, layout: Layout, ours: Vocabulary) -> dict[str, Field]:
    prefix, fields = f"{base.architecture}.", {}
    if tuple(Vocabulary.of(base.fields).tokens) == tuple(ours.tokens) or not ours.is_known:
        fields = {key: base.fields[key] for name in _OF_TOKENIZER if (key := f"tokenizer.ggml.{name}") in base.fields}
    if metadata.is_known(layout):
        return fields
    for key, field in base.fields.items():
        has_text = any(isinstance(value, str) for value in (field.value, *items_in(field)[:1]))
        if key.startswith((prefix, "xielu.")) and (not has_text or key.removeprefix(prefix) in _WORDS):
            fields[key] = field
    fields |= {prefix + key: whole_number(prefix + key, value) for key, value in unstated_settings(layout).items()}
    key, limit = f"{prefix}context_length", context_limit(layout, base.architecture, base.settings)
    longest = limit.tokens if limit else 0
    if not limit and (rope := metadata.rope_of(layout))["rope_type"] == "dynamic" and not rope.get("alpha"):
        longest = layout.count("max_position_embeddings")
    if 0 < longest < fields[key].value:
        original = f"{prefix}rope.scaling.original_context_length"
        if f"{prefix}rope.scaling.type" in fields:  # Without this key, llama.cpp would scale from the declared context.
            fields.setdefault(original, whole_number(original, fields[key].value))
        fields[key] = whole_number(key, longest)
    return fields


def why_not_built(layout: Layout) -> str | None:
    if reason := metadata.why_not_built(layout):
        return reason
    unknown = [name for name, found in _names(layout).items() if found is None]
    return f"llama.cpp has no name for its {brief(unknown)}" if unknown else None


def built_template(layout: Layout, origin: Origin) -> GgufLayout:
    require_runnable(layout)
    if reason := why_not_built(layout):
        raise WorkbenchError(
            f"We cannot make the GGUF metadata of {layout.name}, since {reason}. Convert it with llama.cpp's "
            "convert_hf_to_gguf.py to a 16-bit GGUF, and pass that as --gguf-base (gguf_base=)."
        )
    fields = header_fields(layout, origin)
    return replace(family_template(layout, fields["tokenizer.ggml.tokens"].value.length), fields=fields)


def family_template(layout: Layout, tokens: int) -> GgufLayout:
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
    return GgufLayout(dict(sorted(tensors.items(), key=_reading_order)), parts, None, vectors, generated)


def _names(layout: Layout) -> dict[str, str | None]:
    """Return GGUF's names, by the name of a layer, or of another tensor of the source."""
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
