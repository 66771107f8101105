"""Reading the integer packings of other tools, which we do not write: GPTQ, AWQ, and their kin.

What a layer holds is read from its tensors. The config says only how codes and zero points are laid out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.config import is_text_form
from workbench.checkpoint.layout import Layer, with_prefix
from workbench.checkpoint.placement import is_run, placement_of
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.tensor_files import SafetensorsFiles
from workbench.checkpoint.ties import HEAD
from workbench.errors import WorkbenchError
from workbench.model.checkpoint_weights import FLOATS, UNAPPLIED, WrittenWeights, stated_dtype
from workbench.model.model import Model
from workbench.schemes.packing import unpack
from workbench.schemes.scheme import Scheme
from workbench.targets import target_named
from workbench.targets.packings import Packing, packing_of

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Of eight neighbouring rows, within their word.


class _Stored(NamedTuple):
    module: str
    leaves: tuple[str, ...]
    bits: int
    group: int


class PackedWeights(WrittenWeights):
    """Also of a plain checkpoint, in which no layer is packed."""

    def __init__(self, repository: Repository, model: Model) -> None:
        super().__init__(model.reader)
        self.packing: Packing = packing_of(repository)
        self.files, self.layout = SafetensorsFiles(repository), model.reader.source.layout
        self.dtype, layout = stated_dtype(repository.config) or "float32", self.layout
        self.target = target_named("compressed-tensors" if self.packing.name == "compressed-tensors" else "autoround")
        self.is_text_only = is_text_form(repository.config, layout.config)
        self._names = {self._as_in_source(name): name for name in self.files.tensors}
        self.absent = self._absent()
        self._stored = {layer.name: self._found(layer) for layer in self.held_layout.layers}
        self._head = None
        if layout.tied and any(name.startswith(f"{HEAD}.") for name in self._names):
            embedding = next(layer for layer in layout.layers if layer.is_input_embedding)
            if repository.config.get("tie_word_embeddings") is False or f"{HEAD}.weight" not in self._names:
                self._head = embedding._replace(name=HEAD)
                self._stored[HEAD] = self._found(self._head)
        packed = ((name, x) for name, x in self._stored.items() if x.bits < 16 and name in layout.by_name)
        self.assignment = {name: Scheme(x.bits, x.group) for name, x in packed}
        read = {f"{x.module}.{leaf}" for x in self._stored.values() for leaf in x.leaves}
        for tensor in self.held_layout.others:
            read.add(name := layout.full_name(tensor.name))
            self._require(name, tensor.shape)
        self.unread = sorted(self._names[name] for name in self._names.keys() - read)
        self.quantized_modules = {name: layout.by_name[name] for name in self.assignment}

    def _as_in_source(self, name: str) -> str:
        """In the text-only form of a vision-language model, the decoder's names lack the part that leads to it."""
        if self.is_text_only and name.startswith(("model.", f"{HEAD}.")):
            decoder = self.layout.prefix.rpartition(".")[0]
            head = next((layer.name for layer in self.layout.layers if layer.kind == "head"), HEAD)
            return with_prefix(name, {decoder: decoder, "model": decoder, HEAD: head})
        return self.layout.full_name(name)

    def _absent(self) -> set[str]:
        layout, modules = self.layout, {name.rpartition(".")[0] for name in self._names}

        def may_lack(name: str, content: Layer | str) -> bool:
            is_of_text = name.startswith(f"{layout.prefix.rpartition('.')[0]}.") or name.endswith(HEAD)
            return (self.is_text_only and not is_of_text) or not is_run(layout, content)

        layers = (x.name for x in layout.layers if x.name not in modules and may_lack(x.name, x))
        others = ((x.name, layout.full_name(x.name)) for x in layout.others)
        return {*layers, *(name for name, full in others if full not in self._names and may_lack(full, name))}

    def layer(self, layer: Layer) -> Tensor:
        if layer.name in self.absent:
            return super().layer(layer)
        module, leaves, bits, group = self._stored[layer.name]
        parts = {leaf: self._read(f"{module}.{leaf}") for leaf in leaves}
        if bits == 16:
            return parts["weight"].T if layer.transposed else parts["weight"]
        codes, zeros, scales, places = (self._gptq if "qweight" in parts else self._compressed)(parts, layer, bits)
        groups = torch.arange(layer.columns, device="cpu") // group if places is None else places.long()
        if len(groups) != layer.columns or int(groups.min()) < 0 or int(groups.max()) >= scales.shape[1]:
            raise WorkbenchError(f"{module} puts its columns into groups that it has no scales for. Download it again.")
        return (codes.float() - zeros.float().expand_as(scales)[:, groups]).mul_(scales.float()[:, groups])

    def tensor(self, name: str) -> Tensor:
        if name in self.absent:
            return super().tensor(name)
        if self.layout.full_name(name) not in self._names and (placement := placement_of(self.layout)):
            return placement.made(name, self.tensor)
        return self._read(self.layout.full_name(name))

    def own_head(self) -> Tensor | None:
        return self._head and self.layer(self._head)

    def _gptq(self, parts: Mapping[str, Tensor], layer: Layer, bits: int) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Codes [rows, columns], zero points and scales [rows, groups], and each column's group if it is stored."""
        zeros = unpack(parts["qzeros"], bits)
        if self.packing.along_rows:
            codes, zeros = (
                x.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for x in (unpack(parts["qweight"], bits), zeros)
            )
            codes = codes.T
        else:
            codes = unpack(parts["qweight"].T, bits)
        # The kernels wrap around, which is how a zero point of 0 survives the subtraction of 1.
        zeros = (zeros.int() + self.packing.zero_offset) % 2**bits
        return codes[:, : layer.columns], zeros.T, parts["scales"].T, parts.get("g_idx")

    def _compressed(self, parts: Mapping[str, Tensor], layer: Layer, bits: int) -> tuple[Tensor, Tensor, Tensor, Any]:
        scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
        if "weight_packed" not in parts:
            scales = scales.reshape(len(scales) if scales.numel() > 1 else 1, -1).expand(layer.rows, -1)
            zeros = torch.zeros(1, device="cpu") if zeros is None else zeros.reshape(-1, scales.shape[1])
            return parts["weight"], zeros, scales, parts.get("weight_g_idx")
        middle = torch.tensor(1 << (bits - 1), device="cpu")
        zeros = middle if zeros is None else unpack(zeros.T, bits).T[: layer.rows]
        return unpack(parts["weight_packed"], bits)[:, : layer.columns], zeros, scales, parts.get("weight_g_idx")

    def _found(self, layer: Layer) -> _Stored:
        module, rows, columns = layer.name, layer.rows, layer.columns

        def shape(leaf: str) -> tuple[int, ...]:
            name = self._names.get(f"{module}.{leaf}")
            return (self.files.tensors[name].shape or (1,)) if name else ()

        def stored(bits: int, groups: int, *leaves: str) -> _Stored:
            # A last group may be partial, so its size is the least usual one that gives this many.
            sizes = (size for size in (*(2**n for n in range(3, 14)), columns) if -(-columns // size) == groups)
            group = columns // groups if columns % groups == 0 else next(sizes, 0)
            group = next((size for size in self.packing.group_sizes if -(-columns // size) == groups), group)
            if not group or bits not in (2, 3, 4, 8):
                raise WorkbenchError(f"{module} has {groups} groups of {bits} bits, {UNAPPLIED}")
            return _Stored(module, tuple(filter(shape, leaves)), bits, group)

        if shape("qweight") and self.packing.name != "compressed-tensors":
            groups, bits = (*shape("scales"), 1)[0] or 1, 32 * (0, *shape("qzeros"))[-1] // rows
            words = (columns, rows * bits // 32) if self.packing.along_rows else (-(-columns * bits // 32), rows)
            self._require(f"{module}.scales", (groups, rows))
            self._require(f"{module}.qzeros", (groups, rows * bits // 32), "I32")
            self._require(f"{module}.qweight", words, "I32")
            if self.packing.along_rows and bits != 4:
                raise WorkbenchError(f"{module} has {bits} bits in AWQ's packing, {UNAPPLIED}")
            return stored(bits, groups, "qweight", "qzeros", "scales", "g_idx")
        companions = "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
        if shape("weight_packed") and self.packing.name == "compressed-tensors":
            groups, bits = (1, *shape("weight_scale"))[-1] or 1, 32 * shape("weight_packed")[-1] // columns
            self._require(f"{module}.weight_scale", (rows, groups))
            self._require(f"{module}.weight_packed", (rows, columns * bits // 32), "I32")
            if shape("weight_zero_point"):
                self._require(f"{module}.weight_zero_point", (-(-rows * bits // 32), groups), "I32")
            return stored(bits, groups, "weight_packed", *companions)
        if (scales := shape("weight_scale")) and self.packing.name == "compressed-tensors":
            self._require(f"{module}.weight", (rows, columns), "I8", "F8_E4M3")
            if scales != (1,):
                self._require(f"{module}.weight_scale", (rows, scales[-1]))
            return stored(8, scales[-1], "weight", *companions)
        self._require(f"{module}.weight", (columns, rows) if layer.transposed else (rows, columns), *FLOATS)
        return _Stored(module, ("weight",), 16, columns)

    def _require(self, name: str, shape: tuple[int, ...], *dtypes: str) -> None:
        found = self.files.tensors.get(self._names.get(name, ""))
        if found is None or found.shape != shape or (dtypes and found.dtype not in dtypes):
            raise WorkbenchError(f"It has no {name} of shape {list(shape)} in a type that we decode.")

    def _read(self, name: str) -> Tensor:
        return self.stored(self._names[name])
