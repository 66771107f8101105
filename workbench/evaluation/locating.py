"""From the places and Hub ids that users give for checkpoints to named files on this machine."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from workbench.checkpoint.hub import open_repository
from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, NoConfigError, Repository
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.family import FAMILY_FILE, Family
from workbench.targets.gguf.names import FILE, find_gguf, gguf_models, tagged_gguf
from workbench.text.seen import SEEN_TEXT_FILE
from workbench.util.files import PathLike, as_path

MOST_CHECKPOINTS = 40
Checkpoints = Mapping[str, PathLike] | Iterable[PathLike] | PathLike

_HUB_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+(?:@[\w./-]+)?):([\w./-]+)")
_WANTED = "a checkpoint's folder, a GGUF file, a Hub id, or the result of `quantize` or `run`"


def named_places(checkpoints: Checkpoints) -> tuple[dict[str, PathLike], list[str]]:
    """Return the places by name, and the names that the user chose.

    The others get the shortest end of their path that tells them apart.
    """
    if isinstance(checkpoints, Mapping):
        pairs = [(str(name), _place(place)) for name, place in checkpoints.items()]
    else:
        alone = isinstance(checkpoints, str | os.PathLike) or not isinstance(checkpoints, Iterable)
        given: Iterable[object] = [checkpoints] if alone else checkpoints  # type: ignore[assignment]
        pairs = [_labelled(place) for own in given for place in _members(own)]
    if not 1 <= len(pairs) <= MOST_CHECKPOINTS:
        raise WorkbenchError(f"{len(pairs)} checkpoints were given. Give 1 to {MOST_CHECKPOINTS}.")
    endings = [[name] if name.strip() else _endings(place) for name, place in pairs]
    counts = Counter(ending for own in endings for ending in own)
    names = [next((ending for ending in own if counts[ending] == 1), own[-1]) for own in endings]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise WorkbenchError(f"{twice[0]} is given twice. Give each checkpoint once, under a name of its own.")
    return {name: place for name, (_, place) in zip(names, pairs, strict=True)}, [name for name, _ in pairs if name]


def is_hub_file(place: PathLike) -> bool:
    """Return whether a place is a GGUF file on the Hub, as in owner/name:Q4_K_M."""
    return isinstance(place, str) and bool(_HUB_FILE.fullmatch(place)) and not os.path.exists(place)  # noqa: PTH110


def located(place: PathLike) -> Path | Repository:
    """A GGUF file, or a repository with a config.json, of which nothing else has been downloaded yet."""
    path = as_path(place, _WANTED)
    if not path.exists():
        if isinstance(place, str) and (found := _HUB_FILE.fullmatch(place)):
            return _hub_gguf(found[1], found[2])
        if path.suffix.lower() == ".gguf" or not isinstance(place, str):
            raise WorkbenchError(f"{path} does not exist. Check the path; a GGUF file on the Hub is owner/name:Q4_K_M.")
        try:
            repository = open_repository(place)
        except NoConfigError:
            return _hub_gguf(place, None)
        has_safetensors = any(file.endswith(".safetensors") for file in repository.files)
        if has_safetensors or not gguf_models(repository.files):
            return repository
        return _hub_gguf(place, None)
    if (path / "checkpoint" / RECIPE_FILE).is_file() and not (path / CONFIG).exists():
        path /= "checkpoint"
    if path.name == "model.safetensors":
        path = path.parent
    return find_gguf(path) or open_repository(path)


def _hub_gguf(name: str, wanted: str | None) -> Path:
    """`wanted` is a file's name, or its type as llama.cpp's `-hf` takes it."""
    from workbench.checkpoint.hub import HubRepository

    repository = HubRepository(name, lambda files: tagged_gguf(name, files, wanted)[0])
    parts = tagged_gguf(name, repository.files, wanted)
    if wanted is None and len(gguf_models(repository.files)) > 1:
        warn(f"Of the models in {name}, {parts[0]} is taken, as llama.cpp does. Name another as in {name}:Q8_0.")
    for file in {RECIPE_FILE, SEEN_TEXT_FILE}.intersection(repository.files):
        repository.fetch(file)
    return [repository.fetch(part) for part in parts][0]  # noqa: RUF015 (all parts are needed)


def _members(given: object) -> list[PathLike]:
    """A family, or its folder, stands for all of its checkpoints."""
    is_family = isinstance(given, str | os.PathLike) and os.path.isfile(as_path(given) / FAMILY_FILE)  # noqa: PTH113
    if is_family or isinstance(given, Family):
        return [report.checkpoint for report in Family.load(given).reports.values()]  # type: ignore[arg-type]
    return [_place(given)]


def _place(given: object) -> PathLike:
    place = getattr(given, "checkpoint", given)
    return place if isinstance(place, str) else as_path(place, _WANTED)  # type: ignore[arg-type]


def _labelled(place: PathLike) -> tuple[str, PathLike]:
    if isinstance(place, str) and "=" in place and not os.path.exists(place):  # noqa: PTH110 (it never raises)
        name, _, place = place.partition("=")
        return name, place
    return "", place


def _endings(place: PathLike) -> list[str]:
    path = as_path(place, _WANTED)
    parts = list(Path(os.path.abspath(path)).parts[1:] if path.exists() else path.parts)  # noqa: PTH100 (links stay)
    for generic in (FILE, "model.safetensors", "checkpoint"):
        parts = parts[:-1] if len(parts) > 1 and parts[-1] == generic else parts
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)] or [str(place)]
