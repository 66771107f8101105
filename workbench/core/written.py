"""Reading a written checkpoint by its own config, as a loader would."""

import math
from collections.abc import Hashable
from pathlib import Path

from torch import Tensor

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.running.weights import Weights
from workbench.schemes.scheme import FULL
from workbench.targets import target_named
from workbench.targets.shards import Piece


class WrittenWeights(Weights):
    """A checkpoint's weights, decoded, under the names of its source's layout."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.source, self._layout = Source(folder), layout
        super().__init__(Reader(self.source))
        self.config = Recipe.from_json(self.source.config, folder)
        self.target = target_named(self.config.target)
        self.assignment = {name: s for name, s in self.config.wishes(layout).items() if s.quantized}
        self._others = {tensor.name: self.target.other_piece(tensor, layout) for tensor in layout.others}
        pieces = [piece for layer in layout.layers for piece in self._pieces(layer)]
        for piece in (*pieces, *self._others.values()):
            found = self.source.tensors.get(piece.name)
            if found is None or found.shape != piece.whole_shape:
                raise WorkbenchError(
                    f"{folder} is not a quantization of {layout.name} as its config describes: it has no "
                    f"{piece.name} of shape {list(piece.whole_shape)}. Give the model that it was made from."
                )

    @property
    def bytes(self) -> int:
        return sum((self.source.folder / shard).stat().st_size for shard in self.source.shards)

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

    def _pieces(self, layer: Layer) -> list[Piece]:
        return self.target.pieces(layer, self.assignment.get(layer.name, FULL), self._layout)

    def _read(self, piece: Piece) -> Tensor:
        if piece.slots is None:
            return self.reader.tensor(piece.name)
        return self.reader.part(piece.name, piece.slot * math.prod(piece.shape), piece.shape)
