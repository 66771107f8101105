"""Finding the GGUF file that a path means. Only names and first bytes are looked at."""

import re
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
    files = sorted(path for path in place.iterdir() if path.suffix.lower() == ".gguf" and path.is_file())
    models: dict[str, Path] = {}
    for path in (path for path in files if not _BESIDE_A_MODEL.search(path.name)):
        models.setdefault(part[1] if (part := PART.fullmatch(path.name)) else path.name, path)
    if len(models) > 1:
        raise WorkbenchError(f"{place} holds several GGUF models: {brief(models)}. Give the path of one.")
    return next(iter(models.values()), None)
