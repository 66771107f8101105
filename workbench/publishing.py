"""`publish`: a run or a family as repositories of the Hub, laid out beside it and uploaded if asked."""

import glob
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi

from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, Repository
from workbench.checkpoint.side_files import CARD, SOURCE_CARD, SideFiles
from workbench.display.card.body import IMAGE_FOLDER, Subject
from workbench.display.card.downloads import Download, recommended
from workbench.display.card.writing import (
    base_model_of,
    checked_subject,
    load_result,
    make_shareable,
    require_hub_ids,
    with_source_card,
    write_card,
    write_keeping_edits,
)
from workbench.errors import TransientError, WorkbenchError, first_line
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.family import Family, member_id
from workbench.evaluation.report import Report
from workbench.evaluation.stock import size_class_in
from workbench.targets import GGUF
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.names import MMPROJ, PART, find_gguf
from workbench.targets.gguf.sizes import NAMES, PLAIN, size_named
from workbench.util.console import HtmlRepr, Table, paragraphs, size_text
from workbench.util.files import PathLike, list_folder
from workbench.util.names import brief
from workbench.util.options import with_shared_options
from workbench.writer.folder import MANIFEST, Manifest, reserved

FOLDER = "publish"
_SUFFIX = re.compile(r"[-_.]gguf$", re.IGNORECASE)
# In a model's name, llama.cpp's `-hf` would take these for the file's size, or for a file that is no model.
_MISLEADING = re.compile(rf"(^|[-.])({'|'.join(NAMES)}|b?f16)(?=[-.]|$)|mmproj|imatrix|mtp(?=-|$)", re.IGNORECASE)


class LaidOut(NamedTuple):
    """One repository."""

    repo_id: str
    folder: Path
    files: dict[str, int]  # All that goes up, with its bytes.

    def table(self) -> Table:
        rows = [(name, size_text(size)) for name, size in self.files.items()]
        return Table((f"{self.repo_id}, from {self.folder}", size_text(sum(self.files.values()))), rows)


@dataclass(frozen=True, repr=False)
class Publication(HtmlRepr):
    repositories: Sequence[LaidOut]
    notes: Sequence[str]
    uploaded: bool

    @property
    def folders(self) -> list[Path]:
        return [own.folder for own in self.repositories]

    @property
    def outcome(self) -> str:
        return "These files were uploaded." if self.uploaded else "Nothing was uploaded. To send these, pass --upload."

    def to_json(self) -> dict[str, Any]:
        repositories = [own._asdict() | {"folder": str(own.folder)} for own in self.repositories]
        return {"repositories": repositories, "notes": list(self.notes), "uploaded": self.uploaded}

    def __repr__(self) -> str:
        return paragraphs(*(own.table() for own in self.repositories), "\n".join([*self.notes, self.outcome]))


@with_shared_options
def publish(
    result: Report | Family | PathLike,
    repo_id: str,
    upload: bool = False,
    *,
    private: bool = True,
    base_model: str | None = None,
    comparison: Comparison | PathLike | None = None,
    include_private: bool = False,
) -> Publication:
    """Lay checkpoints out as repositories of the Hub, in a folder `publish` beside them. Weights are linked.

    All GGUFs share one repository and one card, under names such as `Model-MP-Q4_K_M.gguf`. Any other checkpoint has
    a repository of its own.

    Args:
        result: What `run` or `evaluate` returned, or the folder of a `run`.
        repo_id: The repository, as owner/name. The members of a family that are no GGUFs add their names to it, in
            place of an ending -GGUF.
        upload: Also upload the listed files. The same call again resumes, and nothing on the Hub is ever deleted.
        private: Whether a new repository is private. One that exists stays as it is.
        comparison: The result of `compare` or its file, with these checkpoints among others, for the cards.

    Returns:
        A publication with `.folders`, one for each repository, and `.notes`. Each of its `.repositories` has a
        `.repo_id`, a `.folder`, and the bytes of all `.files` that go up.

    Raises:
        WorkbenchError: If an id is no Hub id, a checkpoint has moved or changed since its report, or the upload fails.

    Example:
        >>> [folder.name for folder in wb.publish(report, "owner/name").folders]
        ['name']
    """
    if "/" not in repo_id:
        raise WorkbenchError(f"The repo_id {repo_id!r} names no owner. Write it like owner/name.")
    found = load_result(result)
    reports = found.reports if isinstance(found, Family) else {found.recipe.target: found}
    root = (found.folder if isinstance(found, Family) else found.checkpoint.parent) / FOLDER
    stem = _SUFFIX.sub("", repo_id)
    ids = dict.fromkeys(reports, repo_id)
    if isinstance(found, Family):
        ids |= {name: member_id(stem, name) or "" for name, own in reports.items() if own.recipe.target != GGUF.name}
    require_hub_ids(base_model, [repo_id, *ids.values()])
    compared, notes = None if comparison is None else Comparison.load(comparison), list[str]()
    with ExitStack() as stack:
        for report in reports.values():  # No run may replace the weights while they go up.
            stack.enter_context(reserved(report.checkpoint))
        subjects = {name: checked_subject(own, None, compared, include_private) for name, own in reports.items()}
        first = next(iter(subjects.values())).report
        places = {own: root / own.rpartition("/")[2] for own in ids.values()}
        base_model = base_model or base_model_of(first, *places.values(), first.checkpoint)
        model = _MISLEADING.sub("", (base_model or stem).rpartition("/")[2]).strip("-._") or "model"
        ggufs = _gguf_downloads({name: own.report for name, own in subjects.items()}, model)
        # In the cards, a GGUF goes by its tag.
        shown = {name: ggufs[name].tag or name if name in ggufs else name for name in reports}
        family = Family(root, {shown[name]: own.report for name, own in subjects.items()})
        links = {shown[name]: f"https://huggingface.co/{own}" for name, own in ids.items()}
        links |= {shown[name]: f"{links[shown[name]]}/blob/main/{own.file}" for name, own in ggufs.items()}
        repositories = []
        for own_id, folder in places.items():
            members = {name: subjects[name].report for name in reports if ids[name] == own_id}
            held = {shown[name]: ggufs[name] for name in members if name in ggufs}
            subject = subjects[recommended(members)]._replace(family=family, held=held, links=links)
            stack.enter_context(reserved(folder))
            repositories.append(_lay_out(subject, own_id, folder, model, base_model, notes))
        for repository in repositories if upload else ():
            notes += _upload(repository, private)
    return Publication(repositories, list(dict.fromkeys(notes)), upload)


def _gguf_downloads(reports: Mapping[str, Report], model: str) -> dict[str, Download]:
    """Name each GGUF after its size class. Where several have one class, the others go by their bits per weight."""
    files = {name: file for name, report in reports.items() if (file := find_gguf(report.checkpoint))}
    classes, downloads = {name: size_class_in(file) for name, file in files.items()}, dict[str, Download]()
    for name in sorted(files, key=lambda name: size_named(reports[name].recipe.facts.budget) != classes[name]):
        report, taken = reports[name], {own.tag for own in downloads.values()}
        bits = f"{report.rows()[1]['file_bpw']:.2f}bpw"
        tag = next(own for own in (classes[name], bits, name) if own and own not in taken)
        types = {
            scheme.data_type for scheme in report.recipe.resolved(report.layout).schemes.values() if scheme.quantized
        }
        is_mix = bool(types) and (tag, types) != (PLAIN, {PLAIN.lower()})
        ending = f"-00001-of-{part[3]}" if (part := PART.fullmatch(files[name].name)) else ""
        downloads[name] = Download(f"{model}{'-MP' * is_mix}-{tag}{ending}.gguf", tag, f"recipes/{tag}.json")
    return downloads


def _lay_out(
    subject: Subject, repo_id: str, folder: Path, model: str, base_model: str | None, notes: list[str]
) -> LaidOut:
    checkpoint = subject.report.checkpoint
    notes += make_shareable(subject.report)
    files = with_source_card(SideFiles.of(Repository(checkpoint)))
    copies = {name: files.read(name) for name in files.of_terms()}
    weights, others = _gguf_files(subject, model) if subject.held else _own_files(subject.report, files, notes)
    copies |= {name: path.read_bytes() for name, path in others.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for link in (path for path in folder.iterdir() if path.is_symlink() and path.suffix in (".gguf", ".safetensors")):
        link.unlink()
    for name, path in weights.items():
        # A hard link would count as a change of the checkpoint's file, and would keep old weights on the disk.
        try:
            (folder / name).symlink_to(os.path.relpath(path.resolve(), folder.resolve()))
        except OSError as error:
            raise WorkbenchError(
                f"Cannot link {folder / name} to the weights: {error.strerror}. If a file is in the way, move it. "
                "The disk must have symbolic links, which on Windows need Developer Mode."
            ) from error
    notes += write_keeping_edits(folder, copies)
    card = write_card(subject, folder, files, base_model, repo_id)
    notes += card.notes
    names, manifest = sorted({*weights, *copies, *card.files}), Manifest.of(folder)
    manifest.remove(folder, [name for name in manifest.sizes if name not in names])
    if left := [name for name in list_folder(folder) if name not in (*names, MANIFEST)]:
        notes.append(f"In {folder}, these files are yours, and do not go up: {brief(left, 20)}.")
    return LaidOut(repo_id, folder, {name: (folder / name).stat().st_size for name in names})


def _gguf_files(subject: Subject, model: str) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the weights and the recipes of all GGUFs, by their names in the repository."""
    assert subject.family
    weights, recipes = dict[str, Path](), dict[str, Path]()
    for name, download in subject.held.items():
        checkpoint = subject.family.reports[name].checkpoint
        for number, file in enumerate(GgufFiles(find_gguf(checkpoint) or checkpoint).files, 1):
            weights[download.file.replace("-00001-of-", f"-{number:05}-of-")] = checkpoint / file
        if (checkpoint / RECIPE_FILE).is_file():
            recipes[download.recipe] = checkpoint / RECIPE_FILE
        # All checkpoints of a model have the same one.
        weights |= {f"mmproj-{model}.gguf": path for path in checkpoint.glob(MMPROJ)}
    return weights, recipes


def _own_files(report: Report, files: SideFiles, notes: list[str]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return a checkpoint's weights, and the other files that we wrote or that a loader needs, without its card."""
    repository, codec = Repository(report.checkpoint), report.recipe.configured_target.codec
    weights = set(codec.container.open(repository, codec.unindexed).files)
    present = {name for name in repository.files if not name.startswith((".", f"{IMAGE_FOLDER}/"))}
    present -= {*weights, CARD, SOURCE_CARD}
    wanted = {*Manifest.of(report.checkpoint).sizes, *files.needed(repository.config), CONFIG}
    wanted |= {report.recipe.configured_target.config.config_file, "model.safetensors.index.json"}
    if left := sorted(present - wanted):
        notes.append(f"In {report.checkpoint}, these files are yours, and do not go up: {brief(left, 20)}.")
    return {x: report.checkpoint / x for x in weights}, {x: report.checkpoint / x for x in present & wanted}


def _upload(repository: LaidOut, private: bool) -> list[str]:
    """Return a note on weights that are on the Hub from an earlier upload."""
    (repo_id, folder, files), hub = repository, HfApi()
    try:
        hub.create_repo(repo_id, private=private, exist_ok=True)
        hub.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            allow_patterns=list(map(glob.escape, files)),
            commit_message="Upload with mixed-precision-workbench",
        )
        there = hub.list_repo_files(repo_id)
    except Exception as error:  # The HTTP client behind huggingface_hub differs between its versions.
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise WorkbenchError(
                f"The Hub refuses to let you write {repo_id} ({first_line(error)}). "
                "Run `hf auth login` with a token that may write there."
            ) from error
        raise TransientError(
            f"The upload of {repo_id} stopped ({first_line(error)}). Run the same command again: it goes on from there."
        ) from error
    if not (stale := [name for name in there if name not in files and name.endswith((".gguf", ".safetensors"))]):
        return []
    command = shlex.join(["hf", "repos", "delete-files", repo_id, *stale])
    return [f"{repo_id} also holds weights that its card does not describe. To remove them, run `{command}`."]
