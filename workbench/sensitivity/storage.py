"""The sensitivity file: a zip of NumPy arrays, one of which holds JSON. Nothing in it is pickled."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.files import parse_json, replacing, require_format
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.text.windows import Windows

FORMAT, FORMAT_VERSION = "workbench-sensitivity", 1


def write_fields(path: Path, fields: Mapping[str, Any]) -> None:
    statistics: Statistics = fields["statistics"]
    groups = {name: getattr(statistics, name) for name in ("rows", "columns", "token_weights")}
    groups |= {name: fields[name] for name in ("scores", "weight_errors", "gains", "input_kl")}
    groups["text"] = {split: windows.tokens for split, windows in fields["text"].items()}
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "layout": fields["layout"].to_json(),
        **{name: fields[name] for name in ("provenance", "location", "calibration", "input_peaks")},
        **{name: getattr(statistics, name) for name in ("coverage", "fold_domains", "fold_tokens")},
        "text_domains": {split: windows.domains for split, windows in fields["text"].items()},
        "arrays": {name: [(key, array.shape) for key, array in group.items()] for name, group in groups.items()},
    }
    # Each group is one flat array: a zip member for each of 80,000 layers would take minutes.
    arrays: dict[str, Any] = {
        name: np.concatenate([array.ravel() for array in group.values()] or [[]]) for name, group in groups.items()
    }
    arrays["description"] = np.frombuffer(zlib.compress(json.dumps(description).encode()), np.uint8)
    with replacing(path) as draft, draft.open("wb") as stream:
        np.savez(stream, **arrays)


def read_fields(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise WorkbenchError(f"There is no file {path}. Give one that `workbench analyze` wrote.")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            text = zlib.decompressobj().decompress(file["description"].tobytes(), 2**30).decode()
            description = parse_json(text, path)
            require_format(description, FORMAT, FORMAT_VERSION, path)
            groups = {name: _cut(file[name], parts) for name, parts in description["arrays"].items()}
        return _fields(description, groups)
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile, zlib.error):
        raise WorkbenchError(f"{path} is damaged or is no sensitivity file. Run `workbench analyze` again.") from None


def _cut(flat: np.ndarray, parts: list[tuple[Any, list[int]]]) -> list[tuple[Any, np.ndarray]]:
    start, found = 0, []
    for key, shape in parts:
        end = start + math.prod(shape)
        found.append((key, flat[start:end].reshape(shape)))
        start = end
    return found


def _fields(description: Mapping[str, Any], groups: Mapping[str, list[tuple[Any, np.ndarray]]]) -> dict[str, Any]:
    statistics = Statistics(
        dict(groups["rows"]),
        dict(groups["columns"]),
        dict(groups["token_weights"]),
        description["coverage"],
        tuple(description["fold_domains"]),
        tuple(description["fold_tokens"]),
    )
    return {
        "layout": Layout.from_json(description["layout"]),
        "statistics": statistics,
        "text": {split: Windows(rows, tuple(description["text_domains"][split])) for split, rows in groups["text"]},
        **{name: description[name] for name in ("provenance", "location", "calibration")},
        **{name: {Scheme(*key): array for key, array in groups[name]} for name in ("scores", "weight_errors")},
        "gains": {(rounding, Scheme(*key)): array for (rounding, key), array in groups["gains"]},
        "input_kl": dict(groups.get("input_kl", ())),
        "input_peaks": description.get("input_peaks", {}),
    }
