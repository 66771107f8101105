"""The sensitivity file: a zip of NumPy arrays, one of which holds JSON. Nothing in it is pickled."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.recipe.provenance import Calibration, Provenance
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.text.sequences import SPLITS, SUPPLEMENT, Sequences
from workbench.util.files import parse_json, replacing, require_format

# Version 2 adds domain weights, images and `counted`, and version 3 the supplement, `inputs`, `top_tokens` and
# other metrics.
FORMAT, FORMAT_VERSION = "workbench-sensitivity", 3

# From the keys in the file, which never change, to the fields of Sensitivity.
_ARRAYS = {"scores": "scores", "weight_errors": "weight_errors", "gains": "kl_ratios", "input_kl": "input_kl"}
_VALUES = {"location": "location", "calibration": "corrections", "input_peaks": "input_absmax"}

_Count = Annotated[int, pydantic.Field(ge=0, lt=2**48)]
_Factor = Annotated[float, pydantic.Field(ge=0, lt=1e30)]
_Shape = list[_Count]


class _Arrays(pydantic.BaseModel):
    """The key and shape of each part of the flat arrays."""

    rows: list[tuple[str, _Shape]]
    columns: list[tuple[str, _Shape]]
    token_weights: list[tuple[str, _Shape]]
    text: list[tuple[str, _Shape]]
    scores: list[tuple[Scheme, _Shape]]
    weight_errors: list[tuple[Scheme, _Shape]]
    gains: list[tuple[tuple[str, Scheme], _Shape]]
    input_kl: list[tuple[int, _Shape]] = []
    inputs: list[tuple[str, _Shape]] = []
    top_tokens: list[tuple[str, _Shape]] = []
    counted: list[tuple[str, _Shape]] = []
    kv_cache: list[tuple[str, _Shape]] = []  # A release that does not know it loses only work that it never needs.
    pictures: list[tuple[tuple[str, _Count, _Count], _Shape]] = []  # Images, by split, sequence and place in it.


class _Provenance(Provenance, frozen=True):
    """This is the provenance with the keys that every analysis has."""

    fingerprint: str
    analysis: str = pydantic.Field(pattern="^[0-9a-f]+$")  # It names a file in the cache.
    calibration: Calibration


class _Description(pydantic.BaseModel):
    layout: dict[str, Any]
    provenance: _Provenance
    location: str
    calibration: dict[str, _Factor]
    input_peaks: dict[str, _Factor] = {}
    coverage: dict[str, _Count]
    fold_domains: tuple[str, ...]
    fold_tokens: tuple[_Count, ...]
    text_domains: dict[str, tuple[str, ...]]
    arrays: _Arrays


def write_fields(path: Path, fields: Mapping[str, Any]) -> None:
    statistics: Statistics = fields["statistics"]
    groups: dict[str, Any] = {
        "rows": statistics.rows,
        "columns": statistics.columns,
        "token_weights": statistics.token_weights,
    }
    groups |= {key: fields[name] for key, name in _ARRAYS.items()}
    groups["text"] = {split: sequences.tokens for split, sequences in fields["text"].items()}
    counted = {split: x.counted.astype(np.int8) for split, x in fields["text"].items() if x.counted is not None}
    images = {
        (split, sequence, number): np.frombuffer(file, np.int8)
        for split, sequences in fields["text"].items()
        for sequence, files in enumerate(sequences.images)
        for number, file in enumerate(files)
    }
    optional = {"counted": counted, "pictures": images, "kv_cache": fields["kv_cache"]}
    optional |= {"inputs": statistics.inputs, "top_tokens": statistics.top_tokens}
    groups |= {name: group for name, group in optional.items() if group}
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "layout": fields["layout"].to_json(),
        "provenance": fields["provenance"],
        **{key: fields[name] for key, name in _VALUES.items()},
        "coverage": statistics.coverage,
        "fold_domains": statistics.fold_domains,
        "fold_tokens": statistics.fold_tokens,
        "text_domains": {split: sequences.domains for split, sequences in fields["text"].items()},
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
            described = _Description.model_validate(description)
            groups = {name: _cut(file[name], parts) if parts else {} for name, parts in described.arrays}
        fields = _fields(described, groups)
        _require_shapes(fields)
        return fields | {"provenance": description["provenance"]}
    except WorkbenchError:
        raise
    except Exception:  # zipfile and NumPy's header parser raise errors of a dozen kinds.
        raise WorkbenchError(f"{path} is damaged or is no sensitivity file. Run `workbench analyze` again.") from None


def _cut(flat: np.ndarray, parts: list[tuple[Any, list[int]]]) -> dict[Any, np.ndarray]:
    if flat.dtype.kind not in "if" or flat.shape != (sum(math.prod(shape) for _, shape in parts),):
        raise ValueError("not the described array")
    start, found = 0, {}
    for key, shape in parts:
        end = start + math.prod(shape)
        found[key] = flat[start:end].reshape(shape)
        start = end
    return found


def _fields(described: _Description, groups: Mapping[str, dict[Any, np.ndarray]]) -> dict[str, Any]:
    sums = groups["rows"], groups["columns"], groups["token_weights"]
    weights = described.provenance.calibration.weights or {}
    text, more = {}, (weights, groups["inputs"], groups["top_tokens"])
    for split, rows in groups["text"].items():
        images: list[tuple[bytes, ...]] = [()] * len(rows)
        for (own, sequence, _), file in groups["pictures"].items():
            if own == split:
                images[sequence] += (file.tobytes(),)
        counted = groups["counted"][split] != 0 if split in groups["counted"] else None
        shown = tuple(images) if any(images) else ()
        text[split] = Sequences(
            rows, described.text_domains[split], shown, counted, {} if split == SUPPLEMENT else weights
        )
    return {
        "layout": Layout.from_json(described.layout),
        "statistics": Statistics(*sums, described.coverage, described.fold_domains, described.fold_tokens, *more),
        "text": text,
        "kv_cache": groups["kv_cache"],
        **{name: getattr(described, key) for key, name in _VALUES.items()},
        **{name: groups[key] for key, name in _ARRAYS.items()},
    }


def _require_shapes(fields: Mapping[str, Any]) -> None:
    statistics, layout, text = fields["statistics"], fields["layout"], fields["text"]
    layers = [layer for layer in layout.layers if layer.name in statistics.rows]
    folds, free = len(statistics.fold_tokens), not statistics.has_text
    by_fold = (*fields["scores"].values(), *fields["input_kl"].values())
    by_layer = (*fields["weight_errors"].values(), *fields["kl_ratios"].values())
    cache = {"scales": (layout.blocks, 2), "scaled": (layout.blocks, folds), "unscaled": (layout.blocks, folds)}
    if not (
        fields["scores"]
        and {name: array.shape for name, array in fields["kv_cache"].items()} in ({}, cache)
        and not any((array < 0).any() or np.isinf(array).any() for array in fields["kv_cache"].values())
        and np.all(fields["kv_cache"].get("scales", 1) > 0)
        and fields["scores"].keys() == fields["weight_errors"].keys()
        and all(0 < s.bits < 16 and (s.group_size == -1 or 0 < s.group_size < 2**31) for s in fields["scores"])
        and all(array.shape == (len(layers), folds) for array in by_fold)
        and not any((array < 0).any() or np.isinf(array).any() for array in by_fold)
        and all(array.shape == (len(layers),) for array in by_layer)
        and all(layer.name in statistics.rows for layer in layout.layers if layer.in_decoder)
        and statistics.rows.keys() == statistics.columns.keys() == statistics.coverage.keys()
        and all(statistics.rows[x.name].shape == (1 if free else x.rows,) for x in layers)
        and all(statistics.columns[x.name].shape == (folds, 1 if free else x.columns) for x in layers)
        and all(statistics.inputs[x.name].shape == (x.columns,) for x in layers if x.name in statistics.inputs)
        and all(
            top.shape[1:] == (3,) and ((top[:, :2] >= 0) & (top[:, :2] < text["calibration"].tokens.shape)).all()
            for top in statistics.top_tokens.values()
        )
        and len(statistics.fold_domains) == folds
        and (folds == 1 if free else all(statistics.fold_tokens) and text.keys() - {SUPPLEMENT} == set(SPLITS))
        and all(part.tokens.shape[:-1] == (len(part),) for part in text.values())
        and all(
            x.counted is None or (x.counted.shape == x.tokens.shape and x.counted.any(1).all()) for x in text.values()
        )
        and all(not part.weights or part.weights.keys() >= set(part.domains) for part in text.values())
    ):
        raise ValueError("the arrays do not fit the layers")
