"""`model_card`: README.md and its pictures, written into a checkpoint's folder."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.utils import validate_repo_id

from workbench.display import tables
from workbench.display.card.body import body, pictures
from workbench.display.card.markdown import text
from workbench.display.card.preview import preview
from workbench.display.markup import Html
from workbench.errors import WorkbenchError
from workbench.evaluation.report import Report
from workbench.recipe.recipe import Recipe
from workbench.targets import target_named
from workbench.targets.gguf.finding import find_gguf
from workbench.util.files import PathLike, as_path, digest, read_text, replacing, require_writable
from workbench.util.html_repr import HtmlRepr
from workbench.writer.manifest import Manifest, recording

CARD, SOURCE_CARD = "README.md", "README.source.md"
# The last line of our card. Its digest tells an untouched card from one that has been edited since.
_SEAL = re.compile(r"\n<!-- workbench-card ([0-9a-f]+) -->\n")
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


@dataclass(frozen=True, repr=False)
class Card(HtmlRepr):
    """A written model card. It can be used wherever a path can."""

    path: Path
    text: str
    metadata: dict[str, Any]
    verdict: str
    files: list[str]  # Relative to the checkpoint.
    notes: list[str]
    _preview: Html

    def __fspath__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.path)} | {key: getattr(self, key) for key in ("metadata", "verdict", "files", "notes")}

    def __repr__(self) -> str:
        return "\n".join([f"Wrote {self.path} and its pictures.", self.verdict, *self.notes])


def model_card(report: Report | PathLike, *, base_model: str | None = None, repo_id: str | None = None) -> Card:
    """Write README.md and its pictures into the folder of the checkpoint that `report` measured.

    The source's own card is kept as README.source.md, and a card that you have edited as README.edited.md.

    Args:
        report: A `Report`, its file, or the folder of a `run`.
        base_model: The source's Hub id, if it was not read from the Hub.
        repo_id: Where you will publish, for the loading examples.

    Returns:
        A card with `.path`, `.text`, `.metadata` and `.notes`. It can be used wherever a path can.

    Raises:
        WorkbenchError: If the checkpoint has moved or was written again since the report, or an id is no Hub id.

    Example:
        >>> wb.model_card(report, base_model="owner/source").metadata["base_model_relation"]
        'quantized'
    """
    if not isinstance(report, Report):
        path = as_path(report, "the result of `evaluate`, its file, or the folder of a `run`")
        report = Report.load(path / "report.json" if path.is_dir() else path)
    folder = report.checkpoint
    for option, value in (("base_model", base_model), ("repo_id", repo_id)):
        if value is not None and not _is_hub_id(value):
            raise WorkbenchError(f"The {option} {value!r} is no Hub id. Write it like owner/name.")
    _require_measured_checkpoint(report)
    require_writable(folder / CARD)

    notes: list[str] = []
    present = _contents(folder / CARD)
    seal = _SEAL.search(present)
    is_sources = (folder / CARD).exists() and not seal and not (folder / SOURCE_CARD).exists()
    source_card = present if is_sources else _contents(folder / SOURCE_CARD)
    earlier = _metadata(present, []).get("base_model") if seal else None
    # The name of a folder or of a model in memory never has a slash, so a name with one came from the Hub.
    base_model = base_model or (report.model if "/" in report.model else earlier)
    base_model = base_model if base_model and _is_hub_id(base_model) else None
    if base_model is None:
        notes.append(
            "The source was not read from the Hub, so the card names no base_model. Pass base_model='owner/name'."
        )
    inherited = {key: value for key, value in _metadata(source_card, notes).items() if key in _INHERITED}
    if "license" not in inherited:
        notes.append("The source's card states no licence, so neither does this one. Check it before publishing.")

    loading = target_named(report.recipe.target).loading
    data = ModelCardData(
        base_model=base_model,
        base_model_relation="quantized",
        library_name=loading.library,
        tags=["quantized", "mixed-precision", *loading.tags],
        **inherited,
    )
    about = _about_source(inherited, is_sources or (folder / SOURCE_CARD).exists())
    words = body(report, base_model, repo_id, about)
    content, drawn = f"---\n{data.to_yaml()}\n---\n\n{words}", pictures(report)

    sealed = f"{content}\n<!-- workbench-card {digest(content)} -->\n"
    written = {**drawn, CARD: sealed.encode()}
    # What the user has edited is left out of the manifest, so that no later run may replace it.
    is_copied = is_sources and Manifest.of(folder).has_unchanged(folder, CARD)
    with recording(folder, written | ({SOURCE_CARD: (folder / CARD).read_bytes()} if is_copied else {})):
        if is_sources:
            (folder / CARD).rename(folder / SOURCE_CARD)
        elif (folder / CARD).exists() and not (seal and seal[1] == digest(_SEAL.sub("", present))):
            notes.append(f"Your edited card is kept as {(folder / CARD).rename(_free_name(folder)).name}.")
        for name, contents in written.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(contents)
    files = [CARD, *drawn, *([SOURCE_CARD] if is_sources else [])]
    return Card(folder / CARD, sealed, data.to_dict(), tables.verdict(report), files, notes, preview(words, drawn))


def _require_measured_checkpoint(report: Report) -> None:
    folder = report.checkpoint
    if folder.is_file():
        raise WorkbenchError(f"A card goes into a folder. Put {folder.name} into one of its own, and evaluate that.")
    if not ((folder / "config.json").is_file() or find_gguf(folder)):
        raise WorkbenchError(f"The report's checkpoint is no longer at {folder}. Move it back, or evaluate it again.")
    if Recipe.load(folder).to_json() != report.recipe.to_json():
        raise WorkbenchError(f"{folder} was written again after this report. Run `workbench evaluate` on it first.")


def _is_hub_id(name: object) -> bool:
    try:
        validate_repo_id(name)  # type: ignore[arg-type]
    except ValueError:
        return False
    return isinstance(name, str) and name.isascii() and name == name.strip()


def _contents(path: Path) -> str:
    try:
        return read_text(path)
    except WorkbenchError:  # Absent, or in an encoding that we cannot read: it is kept byte for byte all the same.
        return ""


def _metadata(card: str, notes: list[str]) -> dict[str, Any]:
    if not card.lstrip().startswith("---"):
        return {}
    try:
        data = ModelCard(card, ignore_metadata_errors=True).data.to_dict()
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        notes.append("The metadata of the source's card is not valid YAML, so none of it was carried over.")
        return {}
    return {key: value for key, value in data.items() if _is_words(value)}


def _is_words(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def _about_source(inherited: dict[str, Any], has_card: bool) -> list[str]:
    licence = inherited.get("license_name") or inherited.get("license")
    named = ", ".join(licence) if isinstance(licence, list) else licence
    words = [f"The source model's licence, {text(named)}, applies." if named else "The source model's licence applies."]
    if has_card:
        words.append(f"Its own card, with its intended uses and limits, is kept as [{SOURCE_CARD}]({SOURCE_CARD}).")
    return words


def _free_name(folder: Path) -> Path:
    names = (folder / f"README.edited-{number}.md" for number in itertools.count(2))
    return next(path for path in itertools.chain([folder / "README.edited.md"], names) if not path.exists())
