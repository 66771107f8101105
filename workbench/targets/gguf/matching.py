"""Finding a model's layers in a GGUF file of any family, by comparing weights.

The converter renames, stacks, splits and reorders rows by rules of its own for each family. So each layer is first
looked for under its likely name, and otherwise its rows are paired with those that no other layer claims.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError, warn
from workbench.targets.gguf import metadata
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.finding import find_gguf
from workbench.targets.gguf.header import GgufTensor
from workbench.targets.gguf.likeness import Likeness, unexplained
from workbench.targets.gguf.names import HEAD, block_of, fused_name, gguf_name, package_name
from workbench.targets.gguf.template import Entry, Part, Template
from workbench.targets.gguf.types import PLAIN

_RUN_ELEMENTS = 2**22


def base_template(path: Path, source: WeightSource, layout: Layout) -> Template:
    """Of a 16-bit file from llama.cpp's converter, every weight of which is compared with the source's."""
    remedy = "Give the file that llama.cpp's convert_hf_to_gguf.py writes from this model with --outtype bf16 or f16."
    if (found := find_gguf(path)) is None:
        raise WorkbenchError(
            f"The --gguf-base {path} {'is no GGUF file' if path.exists() else 'does not exist'}. {remedy}"
        )
    files = GgufFiles(found)
    if packed := next((tensor for tensor in files.listed.values() if tensor.type not in PLAIN), None):
        raise WorkbenchError(f"The --gguf-base {path} is already quantized ({packed.name} is {packed.type}). {remedy}")
    return _Matcher(files, Reader(source), layout, exact=True).template(remedy)


def matched_template(files: GgufFiles, reader: Reader, layout: Layout) -> Template:
    """Of a quantized file, whose rows are near the source's. A multi-token predictor is not looked at."""
    return _Matcher(files, reader, layout, exact=False).template("Give the model that it was made from.")


def joined_latent(files: GgufFiles, keys: str, values: str) -> Tensor:
    """kv_b_proj, of which the converter keeps each head's rows for keys transposed, and those for values apart."""
    key, value = (files.values(name).view(files.listed[name].shape) for name in (keys, values))
    return torch.cat([key.mT, value], 1).flatten(0, 1)


class _Matcher:
    def __init__(self, files: GgufFiles, reader: Reader, layout: Layout, exact: bool) -> None:
        self._files, self._reader, self._layout, self._exact = files, reader, layout, exact
        self._likeness = Likeness(exact)
        self._parts: dict[str, list[Part]] = {}
        self._columns: dict[str, Sequence[int]] = {}
        self._latent: dict[str, tuple[str, str]] = {}
        self._free = {name: tensor.rows for name, tensor in files.listed.items()}  # Rows that no layer claims yet.

    def template(self, remedy: str) -> Template:
        layout, files = self._layout, self._files
        if metadata.is_known(layout) and (reason := metadata.why_not_built(layout)):
            warn(f"llama.cpp may not run {layout.name} as transformers does, since {reason}. Our KL leaves that out.")
        by_stage: dict[int | None, list[Layer]] = {}
        for layer in layout.layers:
            if layer.kind != "tower" and (self._exact or not layout.is_extra(layer.name)):
                by_stage.setdefault(layout.blocks if layout.is_extra(layer.name) else layer.block, []).append(layer)
        for stage, layers in by_stage.items():
            self._pair_rows(stage, [layer for layer in layers if not self._find_by_name(layer)])
            if lost := next((layer for layer in layers if self._is_lost(layer)), None):
                raise self._refusal(f"no tensor in it has the weights of {lost.name}", remedy)
        filled = {part.tensor for parts in self._parts.values() for part in parts}
        filled |= {name for names in self._latent.values() for name in names}
        rest = [tensor for name, tensor in files.listed.items() if name not in filled and self._counts(tensor)]
        unplaced = [
            x
            for layers in by_stage.values()
            for x in layers
            if x.name not in self._parts and x.name not in self._latent
        ]
        odd = next((name for name in filled if self._free[name]), None)
        if odd := odd or unexplained(rest, files, unplaced, self._reader, layout):
            raise self._refusal(f"its {odd} has values that the model does not", remedy)
        # A file that is all float32 does not show which of its matrices have to be.
        halves = any(tensor.type != "f32" for tensor in files.listed.values() if tensor.name in filled)
        entries = {
            name: Entry(t.shape, t.type == "f32" and (halves or name not in filled)) for name, t in files.listed.items()
        }
        for layer in (x for x in layout.layers if x.kind == "router" and not halves):
            entries |= {
                part.tensor: entries[part.tensor]._replace(wide=True) for part in self._parts.get(layer.name, ())
            }
        parts = {x.name: self._parts[x.name] for x in layout.layers if x.name in self._parts}
        return Template(entries, parts, files.fields, base=files, columns=self._columns, latent=self._latent)

    def _refusal(self, cause: str, remedy: str) -> WorkbenchError:
        return WorkbenchError(
            f"{self._files.path} does not hold the weights of {self._layout.name}: {cause}. It is of another model "
            f"or fine-tune, or the converter changes that tensor in a way that we do not know. {remedy}"
        )

    def _counts(self, tensor: GgufTensor) -> bool:
        is_predictor = block_of(tensor.name, self._layout.blocks) == self._layout.blocks
        return not tensor.name.startswith("rope_") and (self._exact or not is_predictor)

    def _is_lost(self, layer: Layer) -> bool:
        """The converter may leave out a predictor, and what transformers does not build. It may reshape a router."""
        if layer.name in self._parts or layer.name in self._latent or self._layout.is_extra(layer.name):
            return False
        placement = placement_of(self._layout)
        return layer.kind != "router" and not (placement and placement.module(layer) is None)

    def _claim(self, layer: Layer, part: Part) -> None:
        self._parts.setdefault(layer.name, []).append(part)
        self._free[part.tensor] -= len(part.rows)

    def _find_by_name(self, layer: Layer) -> bool:
        layout, listed = self._layout, self._files.listed
        by_role = gguf_name(layer.name, blocks=layout.blocks)
        known = None if layer.container else package_name(f"{layer.name}.weight", layout, self._files.architecture)
        if layer.role == "kv_b" and by_role:
            self._find_latent(layer, by_role.replace("_kv_b", "_k_b"), by_role.replace("_kv_b", "_v_b"))
        names = dict.fromkeys([known, by_role, by_role and fused_name(by_role)])
        for tensor in (listed[name] for name in names if name in listed):
            if self._find_in(layer, tensor) or self._find_columns(layer, tensor):
                break
        if layout.tied and layer.is_input_embedding and HEAD in listed and layer.name in self._parts:
            self._find_in(layer, listed[HEAD])
        return layer.name in self._parts or layer.name in self._latent

    def _find_in(self, layer: Layer, tensor: GgufTensor) -> bool:
        """With its rows in their own order. An embedding may lack its last, which no token names."""
        count = min(layer.rows, tensor.rows) if layer.kind in ("embedding", "head") else layer.rows
        start = 0
        if layer.expert is not None and len(tensor.shape) == 3:
            start = layer.expert * tensor.shape[1] + (tensor.shape[1] - layer.rows) * layer.role.endswith("_up")
        fits = tensor.shape[-1] == layer.columns and 0 <= start <= tensor.rows - count <= tensor.rows
        if not fits or self._free[tensor.name] < count:
            return False
        runs = (
            (self._ours(layer, run), self._files.values(tensor.name, _shifted(run, start)))
            for run in _runs(count, layer)
        )
        if not self._likeness.holds(runs, count, tensor):
            return False
        self._claim(layer, Part(tensor.name, range(count), range(start, start + count)))
        return True

    def _find_columns(self, layer: Layer, tensor: GgufTensor) -> bool:
        """The converter reorders the heads of some attentions, and with them the columns of their output."""
        if layer.role != "o" or tensor.shape != (layer.rows, layer.columns) or self._free[tensor.name] < layer.rows:
            return False
        ours, theirs = self._ours(layer), self._files.values(tensor.name)
        places = self._likeness.paired(ours.T, theirs.T, tensor)
        if places.min() < 0 or not self._likeness.holds([(ours, theirs[:, places])], layer.rows, tensor):
            return False
        self._claim(layer, Part(tensor.name, range(layer.rows), range(layer.rows)))
        self._columns[layer.name] = tuple(places.tolist())
        return True

    def _find_latent(self, layer: Layer, keys: str, values: str) -> None:
        key, value = self._files.listed.get(keys), self._files.listed.get(values)
        if not (key and value and len(key.shape) == len(value.shape) == 3):
            return
        heads, rank, key_size = key.shape
        fits = (heads, rank) == value.shape[::2] and (heads * (key_size + value.shape[1]), rank) == (
            layer.rows,
            layer.columns,
        )
        coarser = min(key, value, key=lambda tensor: tensor.nbytes / tensor.rows / tensor.shape[-1])
        if fits and self._likeness.holds(
            [(self._ours(layer), joined_latent(self._files, keys, values))], layer.rows, coarser
        ):
            self._latent[layer.name] = keys, values
            self._free |= {keys: 0, values: 0}

    def _pair_rows(self, stage: int | None, layers: Sequence[Layer]) -> None:
        """Each layer with the tensors of its block and width that no layer has been found in."""
        listed, blocks, open_rows = self._files.listed, self._layout.blocks, dict[str, Tensor]()
        idle = [t for name, t in listed.items() if self._free[name] == t.rows] if layers else []
        for layer in (layer for layer in layers if layer.kind not in ("embedding", "head")):
            ours, found = self._ours(layer), []
            left = torch.arange(layer.rows)
            for tensor in (t for t in idle if t.shape[-1] == layer.columns and block_of(t.name, blocks) == stage):
                free = open_rows.setdefault(tensor.name, torch.arange(tensor.rows))
                if not (len(left) and len(free)) or len(free) * layer.columns > 2**30:
                    continue
                places = self._likeness.paired(ours[left], self._files.values(tensor.name)[free], tensor)
                # A few rows of zeros may be alike by chance.
                if (hit := places >= 0).sum() * 16 >= min(len(left), len(free)):
                    found.append(Part(tensor.name, tuple(left[hit].tolist()), tuple(free[places[hit]].tolist())))
                    left = left[~hit]
            for part in () if len(left) else found:
                self._claim(layer, part)
                open_rows[part.tensor] = open_rows[part.tensor][
                    ~torch.isin(open_rows[part.tensor], torch.tensor(part.places))
                ]

    def _ours(self, layer: Layer, rows: range | None = None) -> Tensor:
        return self._reader.weight(layer, None, rows)


def _runs(rows: int, layer: Layer) -> Iterator[range]:
    step = rows if layer.transposed else max(1, _RUN_ELEMENTS // layer.columns)
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
