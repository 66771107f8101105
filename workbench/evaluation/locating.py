"""From the places, Hub ids and recipes that users give for checkpoints to named files on this machine, or recipes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from workbench.checkpoint.hub import open_repository
from workbench.checkpoint.repository import CONFIG, RECIPE_FILE, NoConfigError, Repository
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.family import FAMILY_FILE, Family
from workbench.recipe.recipe import PRESETS, Recipe
from workbench.searching.allocator import Solution
from workbench.targets.gguf.names import FILE, find_gguf, gguf_models, tagged_gguf
from workbench.text.seen import SEEN_TEXT_FILE
from workbench.util.files import PathLike, as_path

MOST_CHECKPOINTS = 40
Given = PathLike | Recipe
Checkpoints = Mapping[str, Given | Iterable[Given]] | Iterable[Given] | Given

_HUB_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+(?:@[\w./-]+)?):([\w./-]+)")
_WANTED = "a checkpoint's folder, a GGUF file, a Hub id, a recipe, or the result of `search`, `quantize` or `run`"


class Entrant(NamedTuple):
    given: Given
    is_named: bool  # Whether the user chose its name, or it has one that says nothing of them.
    series: str | None = None


def entrants(checkpoints: Checkpoints) -> dict[str, Entrant]:
    """Return what is to be compared, by name. A place without one gets the shortest end of its path that is unique."""
    pairs: list[tuple[str, Entrant]] = []
    if isinstance(checkpoints, Mapping):
        for name, given in checkpoints.items():
            if not (members := _listed(given)):
                raise WorkbenchError(f"The series {name} is empty. Give it at least one recipe or checkpoint.")
            series = None if members[0] is given else str(name)
            names = [f"{name} #{number + 1}" for number in range(len(members))] if series else [str(name)]
            pairs += [
                (own, Entrant(_given(x), bool(own.strip()), series)) for own, x in zip(names, members, strict=True)
            ]
    else:
        labelled = [_labelled(member) for own in _listed(checkpoints) for member in _members(own)]
        for number, (name, given) in enumerate(labelled, 1):
            name = name or ((given.facts.preset or f"recipe {number}") if isinstance(given, Recipe) else "")
            pairs.append((name, Entrant(given, bool(name.strip()))))
    if not 1 <= len(pairs) <= MOST_CHECKPOINTS:
        raise WorkbenchError(f"{len(pairs)} checkpoints were given. Give 1 to {MOST_CHECKPOINTS}.")
    endings = [[name] if own.is_named else _endings(own.given) for name, own in pairs]
    counts = Counter(ending for own in endings for ending in own)
    names = [next((ending for ending in own if counts[ending] == 1), own[-1]) for own in endings]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise WorkbenchError(f"{twice[0]} is given twice. Give each checkpoint once, under a name of its own.")
    return {name: own for name, (_, own) in zip(names, pairs, strict=True)}


def as_recipe(given: object) -> Recipe | None:
    """Return the recipe that was given in place of a checkpoint: itself, a search result, a file or a preset."""
    if isinstance(solution := getattr(given, "solution", given), Solution):
        return solution.recipe
    if isinstance(given, Recipe | Mapping):
        return Recipe.load(given)
    if not isinstance(given, str | os.PathLike):
        return None
    # Who names a checkpoint's config.json means the checkpoint, whose weights no recipe would give.
    is_file = (path := as_path(given)).suffix.lower() == ".json" and path.name != CONFIG and not os.path.isdir(path)  # noqa: PTH112 (it never raises)
    return (
        Recipe.load(given) if is_file or (isinstance(given, str) and given in PRESETS and not path.exists()) else None
    )


def as_place(given: object) -> PathLike:
    place = getattr(given, "checkpoint", given)
    return place if isinstance(place, str) else as_path(place, _WANTED)  # type: ignore[arg-type]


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


def _listed(given: object) -> list[object]:
    is_one = isinstance(given, str | Mapping | os.PathLike) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)  # type: ignore[call-overload]


def _members(given: object) -> list[object]:
    """A family, or its folder, stands for all of its checkpoints."""
    is_family = isinstance(given, str | os.PathLike) and os.path.isfile(as_path(given) / FAMILY_FILE)  # noqa: PTH113
    if is_family or isinstance(given, Family):
        return [report.checkpoint for report in Family.load(given).reports.values()]  # type: ignore[arg-type]
    return [given]


def _given(given: object) -> Given:
    return as_recipe(given) or as_place(given)


def _labelled(given: object) -> tuple[str, Given]:
    name = ""
    if isinstance(given, str) and "=" in given and not os.path.exists(given):  # noqa: PTH110 (it never raises)
        name, _, given = given.partition("=")
    return name, _given(given)


def _endings(place: Given) -> list[str]:
    path = as_path(as_place(place), _WANTED)
    parts = list(Path(os.path.abspath(path)).parts[1:] if path.exists() else path.parts)  # noqa: PTH100 (links stay)
    for generic in (FILE, "model.safetensors", "checkpoint"):
        parts = parts[:-1] if len(parts) > 1 and parts[-1] == generic else parts
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)] or [str(place)]
