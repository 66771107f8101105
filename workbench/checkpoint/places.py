"""Telling a folder from a Hub id."""

import re
from pathlib import Path

from workbench.checkpoint.repository import Repository
from workbench.errors import WorkbenchError
from workbench.util.files import PathLike, as_path


def open_repository(place: PathLike) -> Repository:
    path = as_path(place)
    if path.is_file():
        raise WorkbenchError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if path.is_dir():
        return Repository(path)
    if not isinstance(place, str) or place.startswith((".", "/", "~")):
        raise WorkbenchError(f"The folder {path} does not exist. Check the path.")
    from workbench.checkpoint.hub import HubRepository

    return HubRepository(place)


def names_repository(place: PathLike) -> bool:
    """A folder, or a Hub id that cannot be meant as the path of a file."""
    path = as_path(place)
    if (
        isinstance(place, str)
        and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", place)
        and not Path(path.parts[0]).exists()
    ):
        return path.suffix not in (".json", ".txt", ".gguf")
    return path.is_dir()
