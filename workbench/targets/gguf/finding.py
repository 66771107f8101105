"""Finding the GGUF file that a path means. Only names and first bytes are looked at."""

import re
from collections.abc import Iterable
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.util.names import brief

FILE = "model.gguf"  # In the checkpoints that we write.
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")  # Of a file that llama.cpp has split.
_BESIDE_A_MODEL = re.compile(r"^\.|^mtp-|mmproj", re.IGNORECASE)  # Hidden files, drafts and vision towers.
_TYPE = re.compile(r"(?<![a-z])(i?q\d_|b?f(16|32))", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # What llama.cpp takes if it is given no tag.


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
        name = file.rpartition("/")[2].lower()
        is_imatrix = "imatrix" in name and not _TYPE.search(name)  # Some models say so after their type.
        if name.endswith(".gguf") and not (is_imatrix or _BESIDE_A_MODEL.search(name)):
            models.setdefault(part[1] if (part := PART.fullmatch(file)) else file, []).append(file)
    return models


def tagged_gguf(repository: str, files: Iterable[str], tag: str | None) -> list[str]:
    """Return the parts of the model that a tag means for llama.cpp's `-hf`, or that has this file name.

    Where it fits several, as Q4_K_M does UD-Q4_K_M too, the plainest name is taken.
    """
    if not (models := gguf_models(files)):
        raise WorkbenchError(f"{repository} has neither a config.json nor a GGUF model. Check the id.")
    for parts in (parts for parts in models.values() if tag in parts or (tag is None and len(models) == 1)):
        return parts
    for wanted in [tag] if tag else _USUAL_TAGS:
        pattern = re.compile(rf"(?<![a-z]){re.escape(wanted)}([-.]|$)", re.IGNORECASE)
        if found := list(filter(pattern.search, models)):
            return models[min(found, key=lambda name: (len(Path(name).name.removesuffix(".gguf")), len(models[name])))]
    raise WorkbenchError(f"{repository} holds {brief(models, 8)}. Name one of them, as in {repository}:Q4_K_M.")
