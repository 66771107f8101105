"""Finding the GGUF file that a path means. Only names and first bytes are looked at."""

import re
from collections.abc import Iterable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.util.names import brief

FILE = "model.gguf"  # In the checkpoints that we write.
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")  # Of a file that llama.cpp has split.
_BESIDE_A_MODEL = re.compile(r"^\.|mmproj|imatrix\.gguf$", re.IGNORECASE)


def find_gguf(place: Path) -> Path | None:
    """A GGUF file, or the one in a folder that has no safetensors. Ollama keeps its own under names with no ending."""
    if place.is_file():
        with place.open("rb") as stream:
            return place if stream.read(4) == b"GGUF" or place.suffix.lower() == ".gguf" else None
    if not place.is_dir() or any(place.glob("*.safetensors")):
        return None
    models = gguf_models(path.name for path in place.iterdir() if path.is_file())
    if len(models) > 1:
        raise WorkbenchError(f"{place} holds several GGUF models: {brief(models)}. Give the path of one.")
    return next((place / parts[0] for parts in models.values()), None)


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model among these files, with its parts."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _BESIDE_A_MODEL.search(file.rpartition("/")[2]):
            models.setdefault(part[1] if (part := PART.fullmatch(file)) else file, []).append(file)
    return models
