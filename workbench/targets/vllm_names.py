"""The names under which vLLM looks a model's modules up in a config, where they are not the checkpoint's."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.checkpoint.families import FUSED
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import kind_of

# Parts of names that it spells in its own way, without translating a config's keys.
_RESPELLED = {
    **dict.fromkeys(("mixtral", "phimoe"), (".mlp.", ".block_sparse_moe.")),
    "minimax_m2": (".block_sparse_moe.", ".mlp."),
    "granitemoehybrid": (".mamba.", ".mixer."),
    "falcon_h1": (".self_attn.", "."),
}
# Where that also matters to modelopt, whose keys are otherwise the checkpoint's names alone.
RESPELLED_IN_MODELOPT = ("minimax_m2", "granitemoehybrid", "falcon_h1")
# Families for which it does not know the members of a fused module, and asks only for the module.
_ASK_FOR_FUSED = ("stablelm",)
# By where a checkpoint has its blocks: beginnings that it changes, in names and in some of a config's keys.
_MOVED = {
    "model.language_model.layers": {
        "model.language_model.": "language_model.model.",
        "lm_head": "language_model.lm_head",
    },
    "layers": {"layers.": "model.layers."},
}


class Module(NamedTuple):
    """One of vLLM's Linears or expert containers."""

    name: str
    members: tuple[str, ...]  # What it asks for if no key has that name. For experts, those of expert 0.
    layers: list[Layer]


def moved(key: str, layout: Layout) -> str:
    """A name or key with its beginning as vLLM has it."""
    changes = {"backbone.": "model."} if layout.model_type == "nemotron_h" else _MOVED.get(layout.prefix, {})
    return next((new + key.removeprefix(old) for old, new in changes.items() if key.startswith(old)), key)


def respelled(name: str, layout: Layout) -> str:
    if layout.model_type == "falcon_h1" and ".mamba." in name:  # Numbered on from the attention layers.
        return f"model.{layout.blocks + int(name.split('.')[2])}.mixer.{name.rpartition('.')[2]}"
    if layout.model_type == "stablelm" and name == "lm_head":
        return ".lm_head"
    old, new = _RESPELLED.get(layout.decoder_type, ("", ""))
    return name.replace(old, new)


def unlisted(layout: Layout) -> list[str]:
    """Linears in vLLM that are none of our layers, since transformers holds them in a module of another kind."""
    matrices = (layout.full_name(tensor.name) for tensor in layout.others if len(tensor.shape) == 2)
    inside = (name for name in matrices if name.startswith(f"{layout.prefix}.") and name.endswith(".weight"))
    return [module for name in inside if kind_of(module := name.removesuffix(".weight"), True) == "linear"]


def aliases(layout: Layout) -> dict[str, str]:
    """Keys that a config needs for vLLM alone, each with the key whose scheme it takes, or "" for 16 bits."""
    keys = dict.fromkeys(layer.container or layer.name for layer in layout.layers if layer.kind != "tower")
    found = {respelled(key, layout): key for key in keys} | dict.fromkeys(unlisted(layout), "")
    if layout.prefix == "layers":  # Its renaming of `layers.` misses the bare name of the list of blocks.
        found["model.layers"] = layout.prefix
    if layout.model_type in _ASK_FOR_FUSED:
        found |= {module: members[0].name for module, members in layout.fused.items()}
    return {alias: key for alias, key in found.items() if alias != key}


def modules(layout: Layout) -> Iterator[Module]:
    """Those of the text decoder and the head."""
    groups: dict[str, list[Layer]] = {}
    for layer in layout.layers:
        if layer.in_decoder or layer.kind == "head":
            groups.setdefault(layer.fused or layer.name, []).append(layer)
    for name, layers in groups.items():
        members = [layer.name for layer in layers if not layer.expert]
        parent, _, leaf = name.rpartition(".")
        if leaf == FUSED[0][0] and layers[0].fused:  # It asks for v_proj even in a block that has none.
            members = [f"{parent}.{member}" for member in FUSED[0][1]]
        if layout.model_type in _ASK_FOR_FUSED:
            members = [name]
        own = [moved(respelled(each, layout), layout) for each in (name, *members)]
        yield Module(own[0], tuple(own[1:]), layers)
