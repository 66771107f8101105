"""The metadata of a checkpoint's card: the terms of its source and its adapter together, and its own tags."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.side_files import (
    ADAPTER_CARD,
    ADAPTER_PREFIX,
    CARD,
    GATING,
    SOURCE_CARD,
    SideFiles,
    front_matter,
    inherited_from,
    listed,
)
from workbench.targets.target import Target
from workbench.util.files import digest

# The last line of our card. Its digest tells an untouched card from one that has been edited since.
SEAL = re.compile(r"\n<!-- workbench-card ([0-9a-f]+) -->\n")
# What stands between these two lines is the publisher's, and no edit to the card.
OWN_BEGINS = "<!-- Write your own text between this line and the next. It is kept when the card is written again. -->"
OWN_ENDS = "<!-- End of your own text. -->"
_OWN = re.compile(f"(?<={re.escape(OWN_BEGINS)}).*(?={re.escape(OWN_ENDS)})", re.DOTALL)
_SEEING = re.compile(
    r".*(image|video|visual|vision|audio|speech|document-question|multi-?modal|any-to-any|ocr).*|vlm?|llava",
    re.IGNORECASE,
)


class Terms(NamedTuple):
    """What the source or the adapter says of itself."""

    whose: str
    metadata: dict[str, Any]
    files: list[str]  # Its licence files in the checkpoint.

    @property
    def licence(self) -> str:
        return ", ".join(listed(self.metadata.get("license_name") or self.metadata.get("license")))


def terms_in(files: SideFiles, notes: list[str]) -> list[Terms]:
    """Return the terms among a checkpoint's files. The adapter's come first, since the Hub shows the first licence."""
    legal = files.legal()
    own, base = list(legal.only(f"{ADAPTER_PREFIX}*")), list(legal.without(f"{ADAPTER_PREFIX}*"))
    source = Terms("source model", inherited_from(files.text(SOURCE_CARD), notes), base)
    metadata = inherited_from(files.text(ADAPTER_CARD), notes, "adapter")
    if links := listed(metadata.get("license_link")):
        renamed = ADAPTER_PREFIX + links[0].removeprefix("./")
        metadata["license_link"] = renamed if renamed in own else links[0]
    if not metadata and {files.read(file) for file in own} <= {files.read(file) for file in base}:
        return [source]
    return [Terms("adapter", metadata, own), source._replace(whose="base model")]


def card_metadata(
    terms: Sequence[Terms], target: Target, layout: Layout, base_model: str | None, has_projector: bool
) -> dict[str, Any]:
    """`has_projector`: whether the towers are in a file beside the model's."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for own in terms for key in own.metadata):
        merged[key] = _joined(key, [own.metadata[key] for own in terms if key in own.metadata])
    # A licence that is only in a file must not pass for the one that the other card names.
    if "license" in merged and any(own.files and not own.licence for own in terms):
        merged["license"] = _joined("license", ["other", merged["license"]])
    tags = ["quantized", "mixed-precision", *target.loading.tags, *merged.pop("tags", ())]
    if _lost_its_towers(target, layout) and not has_projector:
        tags = [tag for tag in tags if not _SEEING.fullmatch(tag)]
        merged["pipeline_tag"] = "text-generation"
    own = {"base_model": base_model, "base_model_relation": "quantized", "library_name": target.loading.library}
    return {key: value for key, value in own.items() if value} | merged | {"tags": list(dict.fromkeys(tags))}


def _joined(key: str, values: list[Any]) -> Any:
    distinct = [value for place, value in enumerate(values) if value not in values[:place]]
    if len(distinct) == 1 or key in ("license_link", "pipeline_tag"):  # The Hub takes one of each.
        return distinct[0]
    if all(isinstance(value, dict) for value in distinct):
        return {name: field for value in reversed(distinct) for name, field in value.items()}
    if key.startswith(GATING):
        are_words = key != "gated" and all(isinstance(value, str) for value in distinct)
        return "\n\n".join(distinct) if are_words else next(filter(None, distinct), distinct[0])
    words = list(dict.fromkeys(word for value in distinct for word in listed(value)))
    return "-and-".join(words) if key == "license_name" else words


def _lost_its_towers(target: Target, layout: Layout) -> bool:
    has_towers = any(layer.kind == "tower" for layer in layout.layers) or "vision_config" in layout.config
    return has_towers and not target.loading.for_model(layout).sees


def first_card(files: SideFiles, target: Target, layout: Layout, base_model: str | None) -> SideFiles:
    """Return a card that states the terms, for a checkpoint that is uploaded before `model_card` writes its own."""
    if not files.only(SOURCE_CARD, ADAPTER_CARD).places:
        return SideFiles()
    metadata = card_metadata(terms_in(files, []), target, layout, base_model, bool(target.codec.companions(layout)))
    words = (
        f"A mixed-precision quantization in the {target.name} format. The licences of its source apply.\n\n"
        "Its quality has not been measured. `workbench evaluate` and `workbench card` write the full card.\n"
    )
    return SideFiles({CARD: sealed(f"{front_matter(metadata)}\n{words}").encode()})


def sealed(card: str) -> str:
    return f"{card}\n<!-- workbench-card {_digest(card)} -->\n"


def is_untouched(card: str) -> bool:
    return bool((seal := SEAL.search(card)) and seal[1] == _digest(SEAL.sub("", card)))


def own_text(card: str) -> str:
    return found[0].strip("\n") if (found := _OWN.search(card)) and found[0].strip() else ""


def with_own_text(card: str, words: str) -> str:
    return _OWN.sub(lambda _: f"\n\n{words}\n\n" if words else "\n", card)


def _digest(card: str) -> str:
    return digest(with_own_text(card, ""))
