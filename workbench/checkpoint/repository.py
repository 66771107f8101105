"""The files of a model, an adapter or a checkpoint. This is a folder of them; hub.py has a commit on the Hub."""

import fnmatch
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.checkpoint.header import TensorInfo, read_header
from workbench.errors import WorkbenchError
from workbench.runtime.cache import Cache
from workbench.util.files import digest, file_stamp, list_folder, read_json_object

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
RECIPE_FILE = "workbench_recipe.json"  # In every checkpoint that we write. A GGUF one has no config.json.


class NoConfigError(WorkbenchError):
    """A repository on the Hub lacks a file that is needed."""


class Repository:
    revision: str | None = None  # The commit, on the Hub.

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.name = folder.resolve().name
        self.location = str(self.folder)  # Opens these very files again.

    @cached_property
    def files(self) -> list[str]:
        return list_folder(self.folder)

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.folder / CONFIG).is_file():
            raise WorkbenchError(f"{self.location} has no config.json. {_where_else(self.folder)}")
        return read_json_object(self.folder / CONFIG)

    def fetch(self, file: str, into: Path | None = None) -> Path:
        """A file's place on this machine. One that has to be downloaded goes `into` a folder, or the Hub's cache."""
        return self.folder / file

    def is_remote(self, file: str) -> bool:
        """Whether the file has yet to be downloaded."""
        return False

    @property
    def offline(self) -> bool:
        """Whether `files` are only those that were downloaded earlier."""
        return False

    def size(self, file: str) -> int:
        return self.fetch(file).stat().st_size

    def header(self, file: str) -> list[TensorInfo]:
        """Return the header of a safetensors file. That of a remote one has no file positions."""
        return read_header(self.folder, file)

    def sha256(self, file: str, cache: Cache) -> str:
        return cache.file_hash(self.fetch(file))

    def stamp(self, files: Iterable[str]) -> str:
        """Changes whenever these files may have."""
        return digest([file_stamp(self.folder / file) for file in files])


def matches(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)


def _where_else(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return "It is an adapter, and a whole model is needed here."
    inside = [
        path
        for name in (CONFIG, ADAPTER_CONFIG)
        for place in ("snapshots/*", "*")
        for path in folder.glob(f"{place}/{name}")
    ]
    if inside:
        return f"Give the model's own folder, such as {min(inside).parent}."
    return "Give a transformers model folder."
