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
from workbench.model.weights import Weights
from workbench.recipe.recipe import Recipe
from workbench.schemes.floats import float_grid
from workbench.schemes.grids import Grid
from workbench.schemes.scheme import FULL
from workbench.targets import target_named
from workbench.targets.shards import TensorSpec


class CheckpointWeights(Weights):
    """A checkpoint's weights, decoded, under the names of its source's layout."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.source, self._layout = Source(folder), layout
        super().__init__(Reader(self.source))
        self.config = Recipe.from_checkpoint(self.source)
        self.assignment = {name: s for name, s in self.config.resolved(layout).schemes.items() if s.quantized}
        schemes = set(self.assignment.values())
        self.target = target_named(self.config.target).suited_to(schemes)
        if unknown := sorted(scheme.label for scheme in schemes if not self.target.holds(scheme)):
            raise WorkbenchError(f"{folder} holds {unknown[0]}, which we cannot decode. Evaluate it in its runtime.")
        self._unindexed = [file for file in self.target.unindexed if file in self.source.files]
        self.tensors = self.source.tensors  # The reader looks here too.
        self.tensors |= {tensor.name: tensor for file in self._unindexed for tensor in read_header(folder, file)}
        self._others = {tensor.name: self.target.other_spec(tensor, layout) for tensor in layout.others}
        specs = [spec for layer in layout.layers for spec in self._specs(layer)]
        for spec in (*specs, *self._others.values()):
            found = self.tensors.get(spec.name)
            if found is None or found.shape != spec.whole_shape:
                raise WorkbenchError(
                    f"{folder} is not a quantization of {layout.name} as its config describes: it has no "
                    f"{spec.name} of shape {list(spec.whole_shape)}. Give the model that it was made from."
                )

    @property
    def bytes(self) -> int:
        return sum((self.source.folder / shard).stat().st_size for shard in (*self.source.shards, *self._unindexed))

    def tag(self, content: Layer | str) -> Hashable:
        return self

    def layer(self, layer: Layer) -> Tensor:
        tensors = [self._read(spec) for spec in self._specs(layer)]
        if layer.name in self.assignment:
            return self.target.decode(tensors, self.assignment[layer.name])
        stored = self.target.encode_plain(tensors[0], layer)
        return stored.T if layer.transposed else stored

    def tensor(self, name: str) -> Tensor:
        return self._read(self._others[name])

    def input_grid(self, layer: Layer) -> Grid | None:
        scheme = self.assignment.get(layer.name, FULL)
        scale = self.target.decode_input_scale(self._read(self._specs(layer)[-1])) if scheme.calibrated else None
        return float_grid(scheme, scale) if scheme.act_bits < 16 else None

    def _specs(self, layer: Layer) -> list[TensorSpec]:
        return self.target.specs(layer, self.assignment.get(layer.name, FULL), self._layout)

    def _read(self, spec: TensorSpec) -> Tensor:
        if spec.slots is None:
            return self.reader.tensor(spec.name)
        return self.reader.part(spec.name, spec.slot * math.prod(spec.shape), spec.shape)
