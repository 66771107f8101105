"""The header of a file that we write, and the template of a model whose family we know."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.opening import load_tokenizer, tokenizer_folder
from workbench.checkpoint.side_files import ADAPTER_CARD, ADAPTER_PREFIX, CARD, SideFiles, inherited_from, listed
from workbench.checkpoint.source import WeightSource
from workbench.errors import TransientError, WorkbenchError, collected_notes, warn
from workbench.targets.codec import Origin
from workbench.targets.gguf import metadata
from workbench.targets.gguf.context import context_limit
from workbench.targets.gguf.converter import converted_mmproj
from workbench.targets.gguf.families import family_of
from workbench.targets.gguf.files import Field, GgufFiles, field_of, items_in, read_header
from workbench.targets.gguf.metadata import require_runnable, unstated_settings
from workbench.targets.gguf.mmproj import TOWERS, Missing, built_mmproj
from workbench.targets.gguf.names import EMBEDDING
from workbench.targets.gguf.template import (
    GET_CONVERTER,
    GgufLayout,
    Mmproj,
    NeedsConverter,
    experts_in_mxfp4,
    with_mxfp4,
)
from workbench.targets.gguf.tensors import family_template, tensor_names
from workbench.targets.gguf.tokenizing import PHI_3, Vocabulary
from workbench.targets.gguf.vocabulary import add_vocabulary, differences, stop_tokens
from workbench.util.names import brief

# The keys of a file that we write. They come from the model, and from a template only what llama.cpp computes with.
#
# A converter also records local names, authors, data sets and paths. Those are private or describe another file.

_INFILL = ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
_OF_TOKENIZER = ("remove_extra_whitespaces", "precompiled_charsmap", *(f"{role}_token_id" for role in _INFILL))
_WORDS = ("rope.scaling.type", "hidden_activation")  # The only settings whose values are text.


def header_fields(layout: Layout, origin: Origin, base: GgufFiles | None = None) -> dict[str, Field]:
    tokenizer = load_tokenizer(origin.source, origin.side_files, origin.trust_remote_code, as_text=True)
    theirs = Vocabulary.of(base.fields) if base and gguf.Keys.Tokenizer.LIST in base.fields else None
    with tokenizer_folder(origin.source, origin.side_files) as folder, tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "metadata.gguf"
        writer = gguf.GGUFWriter(path, (base or metadata.known_family(layout)).architecture)
        writer.add_type(gguf.GGUFType.MODEL)
        if family_of(layout):
            metadata.add_hyperparameters(writer, layout, metadata.predictors_in(base) if base else None)
        metadata.add_sampling(writer, folder)
        ours = add_vocabulary(writer, layout, folder, tokenizer, theirs, base.listed[EMBEDDING].rows if base else None)
        writer.add_name(_name(origin.source, ours))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        fields = read_header(path).fields
        if theirs and origin.base:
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


def knows_tokenizer(layout: Layout, origin: Origin) -> bool:
    """Return whether we can describe it without the converter. One that llama.cpp cannot run is refused."""
    tokenizer = load_tokenizer(origin.source, origin.side_files, origin.trust_remote_code, as_text=True)
    with tokenizer_folder(origin.source, origin.side_files) as folder, collected_notes():  # They are given later.
        try:
            return bool(add_vocabulary(gguf.GGUFWriter(None, ""), layout, folder, tokenizer))
        except NeedsConverter:
            return False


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
    if family_of(layout):
        return fields
    for key, field in base.fields.items():
        has_text = any(isinstance(value, str) for value in (field.value, *items_in(field)[:1]))
        if key.startswith((prefix, "xielu.")) and (not has_text or key.removeprefix(prefix) in _WORDS):
            fields[key] = field
    fields |= {prefix + key: field_of(prefix + key, value) for key, value in unstated_settings(layout).items()}
    key, limit = f"{prefix}context_length", context_limit(layout, base.architecture, base.settings)
    longest = limit.tokens if limit else 0
    if not limit and (rope := metadata.rope_of(layout))["rope_type"] == "dynamic" and not rope.get("alpha"):
        longest = layout.count("max_position_embeddings")
    if 0 < longest < fields[key].value:
        original = f"{prefix}rope.scaling.original_context_length"
        if f"{prefix}rope.scaling.type" in fields:  # Without this key, llama.cpp would scale from the declared context.
            fields.setdefault(original, field_of(original, fields[key].value))
        fields[key] = field_of(key, longest)
    return fields


def why_not_built(layout: Layout) -> str | None:
    if reason := metadata.why_not_built(layout):
        return reason
    unknown = [name for name, found in tensor_names(layout).items() if found is None]
    return f"we know no GGUF name for its {brief(unknown)}" if unknown else None


def built_template(layout: Layout, origin: Origin) -> GgufLayout:
    require_runnable(layout)
    if reason := why_not_built(layout):
        raise NeedsConverter(layout, reason)
    fields = header_fields(layout, origin)
    template = family_template(layout, fields["tokenizer.ggml.tokens"].value.length)
    return with_mxfp4(replace(template, fields=fields), experts_in_mxfp4(layout, origin.source))


def finished(template: GgufLayout, layout: Layout, origin: Origin) -> GgufLayout:
    """Add what is the same however the template was made: whose model it is, its towers, and the size of a part."""
    assert template.fields is not None
    about = {"size_label": _size_label(template), **_licence(origin.side_files), **_base_model(origin.source)}
    general = {f"general.{key}": field_of(f"general.{key}", value) for key, value in about.items() if value}
    template = replace(template, fields={**template.fields, **general}, split_bytes=origin.split_bytes)
    if not any(layer.kind == "tower" for layer in layout.layers):
        return template
    try:
        fields, tensors = _mmproj(layout, origin, template)
    except TransientError:
        raise
    except (Missing, WorkbenchError) as error:
        cause = error.message if isinstance(error, WorkbenchError) else f"The cause is that {error}."
        return replace(template, no_mmproj="No mmproj file is written, so llama.cpp will take text alone. " + cause)
    assert template.fields is not None
    general |= {"general.type": field_of("general.type", "mmproj"), "general.name": template.fields["general.name"]}
    del general["general.size_label"]
    return replace(template, mmproj=Mmproj({**fields, **general}, tensors))


def _mmproj(layout: Layout, origin: Origin, template: GgufLayout) -> Mmproj:
    if layout.model_type in TOWERS and family_of(layout):
        return built_mmproj(layout, origin, Vocabulary.of(template.fields or {}).tokens)
    if origin.llama_cpp:
        return converted_mmproj(layout, origin)
    raise WorkbenchError("The towers of this family need llama.cpp's converter. " + GET_CONVERTER)


def _size_label(template: GgufLayout) -> str:
    """Count the weights as the converter does: 135M, or for a mixture 8x7.2B."""
    shapes = {name: entry.shape for name, entry in template.tensors.items()}
    stacks = [shape for name, shape in shapes.items() if "_exps.weight" in name]
    total, routed = sum(map(math.prod, shapes.values())), sum(map(math.prod, stacks))
    experts = max((shape[0] for shape in stacks), default=0)
    return gguf.size_label(total, total - routed, routed // max(experts, 1), experts)


def _licence(files: SideFiles) -> dict[str, str]:
    """An adapter's licence applies beside its base model's, also one that is only in a file."""
    adapter, source = (inherited_from(files.text(card), []) for card in (ADAPTER_CARD, CARD))
    if "license" in source and "license" not in adapter and files.legal().only(f"{ADAPTER_PREFIX}*").places:
        adapter["license"] = "other"
    names, titles, links = (
        list(dict.fromkeys(listed(adapter.get(key)) + listed(source.get(key))))
        for key in ("license", "license_name", "license_link")
    )
    link = next((link for link in links if link.startswith("https://")), "")
    return {"license": " AND ".join(names), "license.name": " AND ".join(titles), "license.link": link}


def _base_model(source: WeightSource) -> dict[str, int | str]:
    if not source.lineage.revision:
        return {}
    owner, _, name = source.name.rpartition("/")
    first = {"name": name, "organization": owner, "repo_url": f"https://huggingface.co/{source.name}"}
    return {"base_model.count": 1} | {f"base_model.0.{key}": value for key, value in first.items()}
