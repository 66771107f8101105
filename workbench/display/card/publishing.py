"""What must hold of a folder and its Hub ids before a card sends it out, and the command that uploads it."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from huggingface_hub.utils import validate_repo_id

from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.display.card.beside import PICTURE_FOLDER
from workbench.errors import WorkbenchError
from workbench.evaluation.report import Report, SourceId
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.targets import TARGETS
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.finding import find_gguf
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.util.names import brief
from workbench.writer.applied import for_sharing, keep_seen_text
from workbench.writer.manifest import Manifest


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
    file = find_gguf(folder)
    if not (file or (folder / CONFIG).is_file()):
        raise WorkbenchError(f"The report's checkpoint is no longer at {folder}. Move it back, or evaluate it again.")
    rewritten = WorkbenchError(f"{folder} was written again after this report. Run `workbench evaluate` on it first.")
    if for_sharing(Recipe.load(folder)).to_json() != for_sharing(report.recipe).to_json():
        raise rewritten
    codec = report.recipe.configured_target.codec
    files = GgufFiles(file) if file else codec.container.open(Repository(folder), codec.unindexed)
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
    ours = RECIPE_FILE, SEEN_TEXT_FILE, f"{PICTURE_FOLDER}/*", *(own.config.config_file for own in TARGETS.values())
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
