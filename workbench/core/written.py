"""Reading a written checkpoint by its own config, as a loader would."""

import math
from collections.abc import Hashable
from pathlib import Path

from torch import Tensor

from workbench.checkpoint.header import read_header
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.running.weights import Weights
from workbench.schemes.floats import float_grid
from workbench.schemes.grids import Grid
from workbench.schemes.scheme import FULL
from workbench.targets import target_named
from workbench.targets.shards import Piece


class WrittenWeights(Weights):
    """A checkpoint's weights, decoded, under the names of its source's layout."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.source, self._layout = Source(folder), layout
        super().__init__(Reader(self.source))
        self.config = Recipe.stated_by(self.source)
        self.assignment = {name: s for name, s in self.config.resolved(layout).schemes.items() if s.quantized}
        schemes = set(self.assignment.values())
        self.target = target_named(self.config.target).suited_to(schemes)
        if unknown := sorted(scheme.label for scheme in schemes if not self.target.holds(scheme)):
            raise WorkbenchError(f"{folder} holds {unknown[0]}, which we cannot decode. Evaluate it in its runtime.")
        self._unindexed = [file for file in self.target.unindexed if file in self.source.files]
        self.tensors = self.source.tensors  # The reader looks here too.
        self.tensors |= {tensor.name: tensor for file in self._unindexed for tensor in read_header(folder, file)}
        self._others = {tensor.name: self.target.other_piece(tensor, layout) for tensor in layout.others}
        pieces = [piece for layer in layout.layers for piece in self._pieces(layer)]
        for piece in (*pieces, *self._others.values()):
            found = self.tensors.get(piece.name)
            if found is None or found.shape != piece.whole_shape:
                raise WorkbenchError(
                    f"{folder} is not a quantization of {layout.name} as its config describes: it has no "
                    f"{piece.name} of shape {list(piece.whole_shape)}. Give the model that it was made from."
                )

    @property
    def bytes(self) -> int:
        return sum((self.source.folder / shard).stat().st_size for shard in (*self.source.shards, *self._unindexed))

    def tag(self, content: Layer | str) -> Hashable:
        return self

    def layer(self, layer: Layer) -> Tensor:
        tensors = [self._read(piece) for piece in self._pieces(layer)]
        if layer.name in self.assignment:
            return self.target.decode(tensors, self.assignment[layer.name])
        stored = self.target.encode_plain(tensors[0], layer)
        return stored.T if layer.transposed else stored

    def tensor(self, name: str) -> Tensor:
        return self._read(self._others[name])

    def input_grid(self, layer: Layer) -> Grid | None:
        scheme = self.assignment.get(layer.name, FULL)
        scale = self.target.decode_input_scale(self._read(self._pieces(layer)[-1])) if scheme.calibrated else None
        return float_grid(scheme, scale) if scheme.act_bits < 16 else None

    def _pieces(self, layer: Layer) -> list[Piece]:
        return self.target.pieces(layer, self.assignment.get(layer.name, FULL), self._layout)

    def _read(self, piece: Piece) -> Tensor:
        if piece.slots is None:
            return self.reader.tensor(piece.name)
        return self.reader.part(piece.name, piece.slot * math.prod(piece.shape), piece.shape)
