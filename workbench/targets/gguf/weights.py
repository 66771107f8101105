"""Reading anyone's GGUF file of a model, as llama.cpp would."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.reader import Reader
from workbench.errors import WorkbenchError
from workbench.schemes.block_bytes import unpack_blocks
from workbench.schemes.scheme import FULL
from workbench.targets.codec import Origin
from workbench.targets.gguf import GGUF
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.matching import joined_latent, require_same_tokens, template_in
from workbench.targets.gguf.names import HEAD, PLAIN, find_gguf, scheme_of
from workbench.targets.gguf.template import GgufLayout, Part
from workbench.targets.weights import WrittenWeights

_RUN_ELEMENTS = 2**22


class GgufWeights(WrittenWeights):
    files: GgufFiles
    dtype = "float32"  # llama.cpp keeps hidden states in it, whatever the weights are.

    def __init__(
        self,
        place: Path,
        reader: Reader,
        origin: Origin,
        written_as: Layout | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`written_as` is the layout from which we have just written the file."""
        super().__init__(reader, device or torch.device("cpu"))
        self.files, self.target, layout = GgufFiles(find_gguf(place) or place), GGUF, reader.source.layout
        self.layout = written_as or replace(layout, template=template_in(self.files, reader, layout))
        if written_as is None:
            require_same_tokens(self.files, origin)
        self._template: GgufLayout = self.layout.template
        tensors = {layer: parts[0].tensor for layer, parts in self._template.parts.items()}
        tensors |= {layer: values for layer, (_, values) in self._template.latent.items()}
        schemes = {layer: scheme_of(self.files.listed[name].type) or FULL for layer, name in tensors.items()}
        unchanged = {layer for layer in schemes if self._template.keeps_mxfp4(layer)}
        self.assignment = {layer: own for layer, own in schemes.items() if own.quantized and layer not in unchanged}

    def rows_held(self, layer: Layer) -> int:
        return 1 + max(part.rows[-1] for part in self._template.parts[layer.name])

    def layer(self, layer: Layer) -> Tensor:
        if names := self._template.latent.get(layer.name):
            return self._finite(joined_latent(self.files, *names), names[0])
        parts = self._template.parts.get(layer.name, ())
        return self._assembled(layer, [part for part in parts if part.tensor != HEAD or not self.layout.tied])

    def own_head(self) -> Tensor | None:
        embedding = next(layer for layer in self.layout.layers if layer.is_input_embedding)
        parts = [part for part in self._template.parts[embedding.name] if part.tensor == HEAD]
        return self._assembled(embedding, parts) if parts else None

    def tensor(self, name: str) -> Tensor:
        """Return a tensor of no layer.

        For a family that we do not know, the file's were found to have the source's values.
        """
        if (vector := self._template.vectors.get(name)) is None:
            return super().tensor(name)
        stored = self._finite(self.files.values(vector.tensor), vector.tensor)
        values = vector.restored(stored.view(self._template.tensors[vector.tensor].shape))
        return values.reshape(self.reader.source.decoded.tensors[name].shape)

    def _assembled(self, layer: Layer, parts: list[Part]) -> Tensor:
        """Rows that the file leaves out keep the source's values."""
        whole = sum(len(part.rows) for part in parts) == layer.rows
        values = torch.empty(layer.rows, layer.columns, device=self.device) if whole else super().layer(layer)
        step = math.ceil(_RUN_ELEMENTS / layer.columns)
        for name, rows, places in parts:
            for start in range(0, len(rows), step):
                own = torch.tensor(places[start : start + step], device="cpu")
                span = range(int(own.min()), int(own.max()) + 1)
                values[list(rows[start : start + step])] = self._finite(self._decoded(name, span), name)[
                    own - span.start
                ]
        columns = self._template.columns.get(layer.name)
        return values if columns is None else values[:, list(columns)]

    def _decoded(self, name: str, rows: range) -> Tensor:
        """On a CPU, and for a type that we do not write, the `gguf` package decodes."""
        type_name = self.files.listed[name].type
        if type_name in PLAIN:
            return self.files.stored(name, rows).to(self.device).float()
        if self.device != torch.device("cpu") and (scheme := scheme_of(type_name)) and GGUF.rules.holds(scheme):
            return unpack_blocks(self.files.stored(name, rows).to(self.device), scheme)
        return self.files.values(name, rows).to(self.device)

    def _finite(self, values: Tensor, name: str) -> Tensor:
        if not all(map(math.isfinite, torch.stack(values.aminmax()).tolist())):
            raise WorkbenchError(
                f"{name} in {self.files.path} holds NaN or infinite values. Download or write it again."
            )
        return values
