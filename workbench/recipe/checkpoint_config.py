"""Finding the quantization config in a file or a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.checkpoint.repository import CONFIG, Repository
from workbench.errors import WorkbenchError
from workbench.targets import TARGETS
from workbench.util.files import MAX_JSON_BYTES, parse_json, read_text


def has_weights(checkpoint: Repository) -> bool:
    return any(target.codec.container.is_in(checkpoint) for target in TARGETS.values())


def config_in_weights(place: Path) -> Mapping[str, Any] | None:
    """If `place` is or holds a file of weights that states its own map."""
    return next(filter(None, (target.config.from_weights(place) for target in TARGETS.values())), None)


def read_config(path: Path) -> Mapping[str, Any]:
    text = read_text(path, MAX_JSON_BYTES)
    data = next(filter(None, (target.config.parse(text) for target in TARGETS.values())), None) or parse_json(
        text, path
    )
    if not isinstance(data, dict):
        raise WorkbenchError(f"{path} must hold a JSON object ({{...}}). Check that it is the right file.")
    return data


def checkpoint_config(checkpoint: Repository) -> Mapping[str, Any]:
    """config.json, joined if it states no map with the file in which a format keeps its own."""
    config = checkpoint.config
    if not any(target.config.recognises(config) for target in TARGETS.values()):
        for file in sorted(
            {target.config.config_file for target in TARGETS.values()} & set(checkpoint.files) - {CONFIG}
        ):
            return config | {"quantization_config": read_config(checkpoint.fetch(file))}
    return config


def is_own_format(checkpoint: Repository) -> bool:
    """Return whether its config is of a format that we write."""
    config = checkpoint_config(checkpoint)
    return any(target.config.recognises(config) for target in TARGETS.values())
