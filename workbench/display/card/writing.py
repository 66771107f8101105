"""`model_card`: README.md and its images, written into a checkpoint's folder."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub.utils import validate_repo_id

from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, Repository
from workbench.checkpoint.side_files import (
    ADAPTER_CARD,
    CARD,
    GATING,
    SOURCE_CARD,
    SideFiles,
    front_matter,
    metadata_of,
)
from workbench.display.card.body import IMAGE_FOLDER, Subject, body, images, own_entry
from workbench.display.card.markdown import preview, text
from workbench.display.markup import Html
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.family import FAMILY_FILE, Family
from workbench.evaluation.report import REPORT_FILE, Report, SourceId
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.targets import TARGETS, model_file
from workbench.targets.gguf.names import MMPROJ
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.util.console import HtmlRepr
from workbench.util.files import PathLike, as_path, replacing, require_writable, write_text
from workbench.util.names import brief
from workbench.util.options import with_shared_options
from workbench.writer.applied import for_sharing, keep_seen_text
from workbench.writer.cards import SEAL, Terms, card_metadata, is_untouched, own_text, sealed, terms_in, with_own_text
from workbench.writer.folder import Manifest, recording, set_aside

# What must hold of a folder and its Hub ids before a card sends it out, and the command that uploads it.


def is_hub_id(name: object) -> bool:
    try:
        validate_repo_id(name)  # type: ignore[arg-type]
    except ValueError:
        return False
    return isinstance(name, str) and name.isascii() and name == name.strip()


def require_hub_ids(base_model: str | None, repo_ids: Iterable[str | None]) -> None:
    for option, value in (("base_model", base_model), *(("repo_id", own) for own in repo_ids)):
        if value is not None and not is_hub_id(value):
            raise WorkbenchError(f"The {option} {value!r} is no Hub id. Write it like owner/name, in 96 characters.")


def tied_to_files(report: Report) -> Report:
    """Raise unless the folder still holds the files that were measured. An older report is given their hash."""
    folder, facts = report.checkpoint, report.recipe.facts
    if folder.is_file():
        raise WorkbenchError(f"A card goes into a folder. Put {folder.name} into one of its own, and evaluate that.")
    if not (model_file(folder) or (folder / CONFIG).is_file()):
        raise WorkbenchError(f"The report's checkpoint is no longer at {folder}. Move it back, or evaluate it again.")
    rewritten = WorkbenchError(f"{folder} was written again after this report. Run `workbench evaluate` on it first.")
    if for_sharing(Recipe.load(folder)).to_json() != for_sharing(report.recipe).to_json():
        raise rewritten
    codec = report.recipe.configured_target.codec
    files = codec.container.open(Repository(folder), codec.unindexed)
    _require_no_strays(report, files.files)
    found = files.content_hash(Cache.from_environment())
    if report.checkpoint_hash:
        if found != report.checkpoint_hash:
            raise rewritten
        return report
    manifest = Manifest.of(folder)
    if not facts.fingerprint or not all(manifest.has_unchanged(folder, name) for name in files.files):
        raise WorkbenchError(
            "This report is from an earlier release, which did not record the weights that it measured. "
            f"Run `workbench evaluate` on {folder} again."
        )
    return replace(report, source_id=SourceId.model_validate(facts.to_json()), checkpoint_hash=found)


def _require_no_strays(report: Report, weights: Iterable[str]) -> None:
    """Earlier releases copied all of a local source's folder."""
    folder, lineage = report.checkpoint, report.recipe.facts.lineage
    if lineage and lineage.revision and not lineage.form:
        return
    ours = RECIPE_FILE, SEEN_TEXT_FILE, f"{IMAGE_FOLDER}/*", *(own.config.config_file for own in TARGETS.values())
    files, manifest = SideFiles.of(repository := Repository(folder)), Manifest.of(folder)
    needed = {*files.needed(repository.config if CONFIG in repository.files else {}), *files.of_terms()}
    rest = files.without(*ours, *weights, ".gitattributes")
    if strays := [file for file in rest if file not in needed and manifest.has_unchanged(folder, file)]:
        raise WorkbenchError(
            f"{folder} holds files that were copied from the source, and that no loader or licence needs: "
            f"{brief(strays, 20)}. They may be private. Delete them, or write the checkpoint again."
        )


def make_shareable(report: Report) -> list[str]:
    """Take the hashes of a user's text, which earlier releases wrote, out of the checkpoint. Return a note if so."""
    folder, calibration, manifest = report.checkpoint, report.recipe.facts.calibration, Manifest.of(report.checkpoint)
    if not (calibration and calibration.domains and manifest.has_unchanged(folder, SEEN_TEXT_FILE)):
        return []
    if not (seen := SeenText.load(folder)) or not len(seen.hashes):
        return []
    keep_seen_text(seen, report.recipe, folder)
    manifest.remove(folder, [SEEN_TEXT_FILE])
    return [f"{SEEN_TEXT_FILE} is moved out of the checkpoint, since parts of your text could be guessed from it."]


def upload_line(repo_id: str, checkpoint: Path) -> str:
    folder = f"./{checkpoint}" if str(checkpoint).startswith("-") else str(checkpoint)
    return shlex.join(["hf", "upload", repo_id, folder, "."])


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
        lines = [f"Wrote {self.path} and its images.", self.verdict, *self.notes, self.upload]
        return "\n\n".join(["\n".join(filter(None, lines)), *map(repr, self.siblings)])


@with_shared_options
def model_card(
    report: Report | Family | PathLike,
    *,
    base_model: str | None = None,
    repo_id: str | None = None,
    comparison: Comparison | PathLike | None = None,
    include_private: bool = False,
) -> Card:
    """Write README.md and its images into the folder of the checkpoint that `report` measured.

    It names every licence and gate of the source and its adapter. What you write between its two marked lines
    stays in it. A card that you have edited elsewhere is kept as README.edited.md.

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
    if isinstance(report := load_result(report), Report):
        require_hub_ids(base_model, [repo_id])
        subject = checked_subject(report, Family.around(report), compared, include_private)
        return _write_in_checkpoint(subject, base_model, repo_id)
    family = replace(report, repo_id=repo_id or report.repo_id)
    require_hub_ids(base_model, map(family.repo_id_of, family.reports))
    # All are checked first, so that all cards are written, or none.
    subjects = [checked_subject(member, family, compared, include_private) for member in family.reports.values()]
    family.save()
    first, *others = (_write_in_checkpoint(subject, base_model, None) for subject in subjects)
    return replace(first, siblings=others)


def load_result(result: Report | Family | PathLike) -> Report | Family:
    if isinstance(result, Report | Family):
        return result
    path = as_path(result, "the result of `evaluate`, its file, or the folder of a `run`")
    is_family = path.name == FAMILY_FILE or (path / FAMILY_FILE).is_file()
    return Family.load(path) if is_family else Report.load(path / REPORT_FILE if path.is_dir() else path)


def checked_subject(
    report: Report, family: Family | None, comparison: Comparison | None, include_private: bool
) -> Subject:
    """Check that the figures are those of the files in the folder, and return as much of them as the card may show."""
    if family:
        require_hub_ids(None, map(family.repo_id_of, family.reports))  # Those of its file go into links.
    if (origin := report.recipe.facts.imported_from) not in (None, *TARGETS):
        raise WorkbenchError(
            f"Cards describe the formats that we write, and this checkpoint's is {origin}. To show it in the card of "
            "one of ours, pass a comparison of both."
        )
    if report.checkpoint.parent.name == "snapshots":
        raise WorkbenchError(f"{report.checkpoint} is in the Hub's cache. Download it to a folder, and evaluate that.")
    report = tied_to_files(report)
    require_writable(report.checkpoint / CARD)
    if comparison:  # With the hash, it is still found once the recipe has lost its local names.
        ours = own_entry(comparison, report)
        hashed = ours.model_copy(update={"checkpoint_hash": report.checkpoint_hash})
        comparison = comparison.model_copy(update={"entries": [hashed if x is ours else x for x in comparison.entries]})
    if include_private:
        return Subject(report, family, comparison)
    return Subject(report.for_sharing(), family and family.for_sharing(), comparison and comparison.for_sharing())


def _write_in_checkpoint(subject: Subject, base_model: str | None, repo_id: str | None) -> Card:
    report, family, folder = subject.report, subject.family, subject.report.checkpoint
    if family:
        repo_id = repo_id or family.repo_id_of(family.name_of(report) or "")
        links = {name: f"https://huggingface.co/{own}" for name in family.reports if (own := family.repo_id_of(name))}
        subject = subject._replace(links=links)
    notes, stored = make_shareable(report), SideFiles.of(Repository(folder))
    files = with_source_card(stored)
    if moved := [name for name in files if name not in stored]:
        # What the user has edited is left out of the manifest, so that no later run may replace it.
        is_copied = Manifest.of(folder).has_unchanged(folder, CARD)
        with recording(folder, {SOURCE_CARD: files.read(SOURCE_CARD)} if is_copied else {}):
            (folder / CARD).rename(folder / SOURCE_CARD)
    card = write_card(subject, folder, files, base_model or base_model_of(report, folder), repo_id)
    upload = repo_id and upload_line(repo_id, folder)
    return replace(card, files=[*card.files, *moved], notes=[*notes, *card.notes], upload=upload)


def with_source_card(files: SideFiles) -> SideFiles:
    """Earlier releases and other tools leave the source's card under the name of ours."""
    is_sources = CARD in files and SOURCE_CARD not in files and not SEAL.search(_card_in(files))
    return files.updated(SideFiles({SOURCE_CARD: files.read(CARD)})) if is_sources else files


def base_model_of(report: Report, *folders: Path) -> str | None:
    """Return the source's Hub id, by the report or else by an earlier card of ours in one of these folders."""
    cards = (_card_in(SideFiles.of(Repository(folder))) for folder in folders)
    earlier = ((metadata_of(card) or {}).get("base_model") for card in cards if SEAL.search(card))
    # The name of a folder or of a model in memory never has a slash, so a name with one came from the Hub.
    return next(filter(is_hub_id, [report.model] if "/" in report.model else earlier), None)


def _card_in(files: SideFiles) -> str:
    return files.text(CARD).replace("\r\n", "\n")


def write_card(subject: Subject, folder: Path, files: SideFiles, base_model: str | None, repo_id: str | None) -> Card:
    """Write the card and its images into `folder`. `files` are the checkpoint's, with the terms of its source."""
    report, notes, earlier = subject.report, list[str](), SideFiles.of(Repository(folder))
    if base_model is None:
        notes.append("The source was not read from the Hub, so the card names no base_model. Pass --base-model.")
    terms, has_projector = terms_in(files, notes), (report.checkpoint / MMPROJ).is_file()
    metadata = card_metadata(terms, report.recipe.configured_target, report.layout, base_model, has_projector)
    for whose in (own.whose for own in terms if not own.licence):
        notes.append(f"The {whose}'s card states no licence. Check which one applies before publishing.")
    if any(key.startswith(GATING) for key in metadata):
        notes.append("The source's gating fields are kept. They take effect once you turn on access requests.")

    words = body(subject, base_model, repo_id, [sentence for own in terms for sentence in _about(own, files)])
    present, drawn = _card_in(earlier), images(subject)
    own_words = own_text(present) or (own_text(_card_in(files)) if report.checkpoint != folder else "")
    card = sealed(with_own_text(f"{front_matter(metadata)}\n{words}", own_words))
    notes += write_keeping_edits(folder, drawn)
    if CARD in earlier and not is_untouched(present):
        notes.append(f"Your edited card is kept as {set_aside(folder / CARD).name}.")
    # With the user's own text it is left out of the manifest, so that no later run may replace it.
    with recording(folder, {} if own_words else {CARD: card.encode()}):
        write_text(folder / CARD, card)
    Manifest.of(folder).remove(folder, earlier.only(f"{IMAGE_FOLDER}/*").without(*drawn))
    return Card(folder / CARD, card, metadata, report.conclusion, [CARD, *drawn], notes, preview(words, drawn))


def write_keeping_edits(folder: Path, contents: Mapping[str, bytes]) -> list[str]:
    """Write files as ours, and return a note for each of the user's that had to make way."""
    manifest = Manifest.of(folder)
    present = (name for name in contents if (folder / name).exists() and not manifest.has_unchanged(folder, name))
    edited = [name for name in present if (folder / name).read_bytes() != contents[name]]
    with recording(folder, contents):
        notes = [f"Your edited {name} is kept as {set_aside(folder / name).name}." for name in edited]
        for name, content in contents.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
    return notes


def _about(terms: Terms, files: SideFiles) -> list[str]:
    named = f", {text(terms.licence)}," if terms.licence else ""
    words = [f"The {terms.whose}'s licence{named} applies."]
    if terms.files:
        words.append(f"See {', '.join(f'[{text(file)}]({quote(file)})' for file in terms.files)}.")
    if any(key.startswith(GATING) and value for key, value in terms.metadata.items()):
        words.append(f"The {terms.whose} is gated, and its conditions of access apply too.")
    card = ADAPTER_CARD if terms.whose == "adapter" else SOURCE_CARD
    if files.text(card).strip():
        words.append(f"[{card}]({card}) is from its own card.")
    return words
