"""The keys of a file that we write. They come from the model, and from a template only what llama.cpp computes with.

A converter also records names, authors, licences, data sets and paths. Those are private or describe another file.
"""

import tempfile
from pathlib import Path

import gguf

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.source import WeightSource
from workbench.checkpoint.tokenizer import load_tokenizer, tokenizer_folder
from workbench.errors import WorkbenchError, warn
from workbench.targets.codec import Origin
from workbench.targets.gguf import agreement, metadata
from workbench.targets.gguf.context import context_limit
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.header import Field, items_in, read_header, whole_number
from workbench.targets.gguf.settings import unstated_settings
from workbench.targets.gguf.tokenizing import PHI_3, Vocabulary
from workbench.targets.gguf.vocabulary import add_vocabulary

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
            lost, found = agreement.differences(theirs, tokenizer, agreement.stop_tokens(folder, tokenizer))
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
    """Only a name on the Hub is public. llama.cpp also decides by the name whether special tokens strip white space."""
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
