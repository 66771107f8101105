"""`model_card`: README.md and its pictures, written into a checkpoint's folder."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from workbench.comparing.comparison import Comparison
from workbench.display import tables
from workbench.display.card.beside import own_entry
from workbench.display.card.body import Subject, body, pictures
from workbench.display.card.inherited import GATING, inherited_from, metadata_of
from workbench.display.card.markdown import text
from workbench.display.card.preview import preview
from workbench.display.card.publishing import is_hub_id, require_hub_ids, upload_line
from workbench.display.markup import Html
from workbench.errors import WorkbenchError
from workbench.evaluation.family import FAMILY_FILE, Family
from workbench.evaluation.report import REPORT_FILE, Report
from workbench.recipe.recipe import Recipe
from workbench.targets import target_named
from workbench.targets.gguf.finding import find_gguf
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, as_path, digest, read_text, replacing, require_writable
from workbench.util.html_repr import HtmlRepr
from workbench.writer.manifest import Manifest, recording

CARD, SOURCE_CARD = "README.md", "README.source.md"
# The last line of our card. Its digest tells an untouched card from one that has been edited since.
_SEAL = re.compile(r"\n<!-- workbench-card ([0-9a-f]+) -->\n")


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
    upload: str | None = None  # The command that publishes the folder, if its Hub id is known.
    siblings: Sequence["Card"] = ()  # Of the rest of a family that was written at once.

    def __fspath__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        facts = {key: getattr(self, key) for key in ("metadata", "verdict", "files", "notes", "upload")}
        return {"path": str(self.path), **facts, "siblings": [card.to_json() for card in self.siblings]}

    def __repr__(self) -> str:
        lines = [f"Wrote {self.path} and its pictures.", self.verdict, *self.notes, self.upload]
        return "\n\n".join(["\n".join(filter(None, lines)), *map(repr, self.siblings)])


@with_shared_options
def model_card(
    report: Report | Family | PathLike,
    *,
    base_model: str | None = None,
    repo_id: str | None = None,
    comparison: Comparison | PathLike | None = None,
) -> Card:
    """Write README.md and its pictures into the folder of the checkpoint that `report` measured.

    The source's own card is kept as README.source.md, and a card that you have edited as README.edited.md.

    Args:
        report: A `Report`, its file, or the folder of a `run`. For a `Family` or its folder, every member's card is
            written, and the others are in the first one's `.siblings`.
        comparison: The result of `compare` or its file, with this checkpoint among others.

    Returns:
        A card with `.path`, `.text`, `.metadata`, `.notes` and the `.upload` command. It can be used wherever a path
        can.

    Raises:
        WorkbenchError: If the checkpoint has moved, was written again since the report or is not in the comparison,
            or if an id is no Hub id.

    Example:
        >>> wb.model_card(report, base_model="owner/source").metadata["base_model_relation"]
        'quantized'
    """
    compared = None if comparison is None else Comparison.load(comparison)
    if not isinstance(report, Report | Family):
        path = as_path(report, "the result of `evaluate`, its file, or the folder of a `run`")
        is_family = path.name == FAMILY_FILE or (path / FAMILY_FILE).is_file()
        report = Family.load(path) if is_family else Report.load(path / REPORT_FILE if path.is_dir() else path)
    if isinstance(report, Report):
        require_hub_ids(base_model, [repo_id])
        return _write(report, base_model, repo_id, Family.around(report), compared)
    family = replace(report, repo_id=repo_id or report.repo_id)
    require_hub_ids(base_model, map(family.repo_id_of, family.reports))
    for member in family.reports.values():  # So that all cards are written, or none.
        _require_measured_checkpoint(member)
        if compared:
            own_entry(compared, member)
    family.save()
    first, *others = (_write(member, base_model, None, family, compared) for member in family.reports.values())
    return replace(first, siblings=others)


def _write(
    report: Report, base_model: str | None, repo_id: str | None, family: Family | None, comparison: Comparison | None
) -> Card:
    folder = report.checkpoint
    if family:
        require_hub_ids(None, map(family.repo_id_of, family.reports))  # Those of its file go into links.
        repo_id = repo_id or family.repo_id_of(family.name_of(report) or "")
    subject = Subject(report, family if family and len(family.reports) > 1 else None, comparison)
    _require_measured_checkpoint(report)
    require_writable(folder / CARD)

    notes: list[str] = []
    present = _contents(folder / CARD)
    seal = _SEAL.search(present)
    is_sources = (folder / CARD).exists() and not seal and not (folder / SOURCE_CARD).exists()
    source_card = present if is_sources else _contents(folder / SOURCE_CARD)
    earlier = metadata_of(present, []).get("base_model") if seal else None
    # The name of a folder or of a model in memory never has a slash, so a name with one came from the Hub.
    base_model = base_model or (report.model if "/" in report.model else earlier)
    base_model = base_model if isinstance(base_model, str) and is_hub_id(base_model) else None
    if base_model is None:
        notes.append(
            "The source was not read from the Hub, so the card names no base_model. Pass base_model='owner/name'."
        )
    inherited = inherited_from(source_card, notes)
    if "license" not in inherited:
        notes.append("The source's card states no licence, so neither does this one. Check it before publishing.")
    if any(key.startswith(GATING) for key in inherited):
        notes.append("The source's gating fields are kept. They take effect once you turn on access requests.")

    loading = target_named(report.recipe.target).loading
    data = ModelCardData(
        base_model=base_model,
        base_model_relation="quantized",
        library_name=loading.library,
        tags=["quantized", "mixed-precision", *loading.tags, *inherited.pop("tags")],
        **inherited,
    )
    about = _about_source(inherited, is_sources or (folder / SOURCE_CARD).exists())
    words = body(subject, base_model, repo_id, about)
    content, drawn = f"---\n{data.to_yaml()}\n---\n\n{words}", pictures(subject)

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
    shown, upload = preview(words, drawn), repo_id and upload_line(repo_id, folder)
    return Card(folder / CARD, sealed, data.to_dict(), tables.verdict(report), files, notes, shown, upload)


def _require_measured_checkpoint(report: Report) -> None:
    folder = report.checkpoint
    if folder.is_file():
        raise WorkbenchError(f"A card goes into a folder. Put {folder.name} into one of its own, and evaluate that.")
    if not ((folder / "config.json").is_file() or find_gguf(folder)):
        raise WorkbenchError(f"The report's checkpoint is no longer at {folder}. Move it back, or evaluate it again.")
    if Recipe.load(folder).to_json() != report.recipe.to_json():
        raise WorkbenchError(f"{folder} was written again after this report. Run `workbench evaluate` on it first.")


def _contents(path: Path) -> str:
    try:
        return read_text(path)
    except WorkbenchError:  # Absent, or in an encoding that we cannot read: it is kept byte for byte all the same.
        return ""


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
