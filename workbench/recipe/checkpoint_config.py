"""Finding the quantization config in a file or a checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.targets import TARGETS
from workbench.util.files import MAX_JSON_BYTES, PathLike, as_path, parse_json, read_text


def is_checkpoint(place: PathLike) -> bool:
    """A folder, or a Hub id that cannot be meant as a path."""
    path = as_path(place)
    hub_id = isinstance(place, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", place)
    return path.is_dir() or bool(hub_id and path.suffix not in (".json", ".txt") and not path.parent.exists())


def has_weights(checkpoint: Source) -> bool:
    return any(file.endswith(".safetensors") for file in checkpoint.files)


def read_config(path: Path) -> Mapping[str, Any]:
    text = read_text(path, MAX_JSON_BYTES)
    data = next(filter(None, (target.parse(text) for target in TARGETS.values())), None) or parse_json(text, path)
    if not isinstance(data, dict):
        raise WorkbenchError(f"{path} must hold a JSON object ({{...}}). Check that it is the right file.")
    return data


def checkpoint_config(checkpoint: Source) -> Mapping[str, Any]:
    """config.json, joined if it states no map with the file in which a format keeps its own."""
    config = checkpoint.config
    if not any(target.recognises(config) for target in TARGETS.values()):
        for file in sorted({target.config_file for target in TARGETS.values()} & set(checkpoint.side_files)):
            return config | {"quantization_config": read_config(checkpoint.fetch(file))}
    return config
