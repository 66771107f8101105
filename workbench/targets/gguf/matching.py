"""Finding a model's layers in a GGUF file of any family, by comparing weights.

The converter renames, stacks, splits and reorders rows by rules of its own for each family. So each layer is first
looked for under its likely name, and otherwise its rows are paired with those that no other layer claims.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import is_run
from workbench.checkpoint.reader import Reader
from workbench.errors import WorkbenchError
from workbench.targets.codec import Origin
from workbench.targets.gguf import metadata
from workbench.targets.gguf.checking import header_faults
from workbench.targets.gguf.fields import header_fields
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.finding import find_gguf
from workbench.targets.gguf.header import GgufTensor
from workbench.targets.gguf.likeness import Likeness
from workbench.targets.gguf.names import HEAD, block_of, fused_name, gguf_name, package_name
from workbench.targets.gguf.settings import require_runnable, require_same_settings, unstated_settings
from workbench.targets.gguf.small_tensors import small_differences
from workbench.targets.gguf.template import Entry, Part, Template
from workbench.targets.gguf.types import PLAIN
from workbench.util.runs import runs_of

_RUN_ELEMENTS = 2**22


def base_template(path: Path, origin: Origin, layout: Layout) -> Template:
    """Of a 16-bit file from llama.cpp's converter, every weight of which is compared with the source's."""
    remedy = "Give the file that llama.cpp's convert_hf_to_gguf.py writes from this model with --outtype bf16 or f16."
    if (found := find_gguf(path)) is None:
        raise WorkbenchError(
            f"The --gguf-base {path} {'is no GGUF file' if path.exists() else 'does not exist'}. {remedy}"
        )
    files = GgufFiles(found)
    if packed := next((tensor for tensor in files.listed.values() if tensor.type not in PLAIN), None):
        raise WorkbenchError(f"The --gguf-base {path} is already quantized ({packed.name} is {packed.type}). {remedy}")
    for place, fault in header_faults(files).items():
        raise WorkbenchError(f"llama.cpp cannot load the --gguf-base {path}: {place}: {fault}. {remedy}")
    if metadata.is_known(layout) and files.architecture != metadata.architecture_of(layout):
        raise WorkbenchError(
            f"The --gguf-base {path} has the architecture {files.architecture}, and {layout.name} needs "
            f"{metadata.architecture_of(layout)}. Leave out --gguf-base."
        )
    require_runnable(layout, files.architecture)
    template = _Matcher(files, Reader(origin.source), layout, exact=True).template(remedy)
    require_same_settings(files, layout, remedy, unstated_settings(layout))
    return replace(template, fields=header_fields(layout, origin, files))


def matched_template(files: GgufFiles, reader: Reader, layout: Layout, remedy: str) -> Template:
    """Of a quantized file, whose rows are near the source's. A multi-token predictor is not looked at."""
    return _Matcher(files, reader, layout, exact=False).template(remedy)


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
        if files.architecture == "gemma3" and metadata.is_known(layout) and metadata.query_factor(layout) != 1:
            raise WorkbenchError(
                f"With {files.path}, llama.cpp scales the queries of {layout.name} otherwise than its config does. "
                "Write the model without --gguf-base, which makes up for that."
            )
        by_block: dict[int | None, list[Layer]] = {}
        for layer in layout.layers:
            if layer.kind != "tower" and (self._exact or not layout.is_extra(layer.name)):
                by_block.setdefault(layout.blocks if layout.is_extra(layer.name) else layer.block, []).append(layer)
        unplaced: list[Layer] = []
        for block, layers in by_block.items():
            self._pair_rows(block, [layer for layer in layers if not self._find_by_name(layer)])
            unplaced += [layer for layer in layers if layer.name not in self._parts and layer.name not in self._latent]
            # The converter may reshape a router, which is then compared as a small tensor.
            for layer in (layer for layer in unplaced if layer.kind != "router" and is_run(layout, layer)):
                raise self._refusal(f"no tensor in it has the weights of {layer.name}", remedy)
        filled = {name for name, tensor in files.listed.items() if self._free[name] < tensor.rows}
        rest = [tensor for name, tensor in files.listed.items() if name not in filled and self._counts(tensor)]
        surplus = (f"its {name} has rows that the model does not" for name in sorted(filled) if self._free[name])
        for cause in itertools.chain(surplus, small_differences(rest, files, unplaced, self._reader, layout)):
            raise self._refusal(cause, remedy)
        parts = {x.name: self._parts[x.name] for x in layout.layers if x.name in self._parts}
        # A file that is all float32 does not show which of its matrices have to be, so there we take the routers.
        wide = {name for name, tensor in files.listed.items() if tensor.type == "f32"}
        if filled <= wide:
            wide -= {part.tensor for x in layout.layers if x.kind != "router" for part in parts.get(x.name, ())}
        entries = {name: Entry(tensor.shape, name in wide) for name, tensor in files.listed.items()}
        return Template(entries, parts, files.fields, base=files, columns=self._columns, latent=self._latent)

    def _refusal(self, cause: str, remedy: str) -> WorkbenchError:
        return WorkbenchError(
            f"{self._files.path} does not hold the weights of {self._layout.name}: {cause}. It is of another model "
            f"or fine-tune, or the converter changes that tensor in a way that we do not know. {remedy}"
        )

    def _counts(self, tensor: GgufTensor) -> bool:
        is_predictor = block_of(tensor.name, self._layout.blocks) == self._layout.blocks
        return not tensor.name.startswith("rope_") and (self._exact or not is_predictor)

    def _claim(self, layer: Layer, part: Part) -> None:
        self._parts.setdefault(layer.name, []).append(part)
        self._free[part.tensor] -= len(part.rows)

    def _known_name(self, layer: Layer) -> str | None:
        if layer.container:
            return gguf_name(layer.name, blocks=self._layout.blocks)
        return package_name(f"{layer.name}.weight", self._layout, self._files.architecture)

    def _find_by_name(self, layer: Layer) -> bool:
        layout, listed = self._layout, self._files.listed
        by_role = gguf_name(layer.name, blocks=layout.blocks)
        known = self._known_name(layer)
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
        fits = heads * (key_size + value.shape[1]) == layer.rows and (heads, rank) == value.shape[::2]
        fits = fits and rank == layer.columns
        coarser = min(key, value, key=lambda tensor: tensor.nbytes / tensor.rows / tensor.shape[-1])
        if fits and self._likeness.holds(
            [(self._ours(layer), joined_latent(self._files, keys, values))], layer.rows, coarser
        ):
            self._latent[layer.name] = keys, values
            self._free |= {keys: 0, values: 0}

    def _pair_rows(self, block: int | None, layers: Sequence[Layer]) -> None:
        """Each layer with the tensors of its block and width that no layer has been found in."""
        unclaimed = (tensor for name, tensor in self._files.listed.items() if self._free[name] == tensor.rows)
        idle = [tensor for tensor in unclaimed if layers and block_of(tensor.name, self._layout.blocks) == block]
        sources: dict[str | None, set[str]] = {}  # By GGUF's name, the source tensors that are known to go there.
        for layer in layers:
            sources.setdefault(self._known_name(layer), set()).add(layer.tensor)
        taken: dict[tuple[str, int], Tensor] = {}
        for layer in (layer for layer in layers if layer.kind not in ("embedding", "head")):
            ours, left, found = self._ours(layer), torch.arange(layer.rows, device="cpu"), []
            # Rows under another layer's name would run as that layer.
            for tensor in (tensor for tensor in idle if layer.tensor in sources.get(tensor.name, [layer.tensor])):
                if not (len(left) and (span := _span_for(layer, tensor))):
                    continue
                mask = taken.setdefault(
                    (tensor.name, span.start), torch.zeros(len(span), dtype=torch.bool, device="cpu")
                )
                if not len(free := (~mask).nonzero()[:, 0]):
                    continue
                places = self._likeness.paired(ours[left], self._files.values(tensor.name, span)[free], tensor)
                if (hit := places >= 0).sum() * 16 >= min(len(left), len(free)):  # A few may be alike by chance.
                    found.append((tensor.name, span.start, left[hit], free[places[hit]]))
                    left = left[~hit]
            for name, start, rows, places in () if len(left) else found:
                taken[name, start][places] = True
                self._claim(layer, Part(name, _compact(rows), _compact(places + start)))

    def _ours(self, layer: Layer, rows: range | None = None) -> Tensor:
        return self._reader.weight(layer, None, rows)


def _span_for(layer: Layer, tensor: GgufTensor) -> range:
    """The rows of a tensor that may be a layer's. An expert keeps its number."""
    if (
        len(tensor.shape) < 2
        or tensor.shape[-1] != layer.columns
        or (layer.expert is None) == ("_exps." in tensor.name)
    ):
        return range(0)
    if layer.expert is None:
        return range(tensor.rows)
    return range(tensor.rows)[layer.expert * tensor.shape[-2] :][: tensor.shape[-2]]


def _compact(numbers: Tensor) -> Sequence[int]:
    """Tens of thousands of experts would have millions."""
    listed = numbers.tolist()
    spaced = range(listed[0], listed[-1] + 1, max(1, listed[min(1, len(listed) - 1)] - listed[0]))
    return spaced if list(spaced) == listed else tuple(listed)


def _runs(rows: int, layer: Layer) -> list[range]:
    step = rows if layer.transposed else max(1, _RUN_ELEMENTS // layer.columns)
    return runs_of(rows, step)


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
