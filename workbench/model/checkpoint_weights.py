"""Reading a written checkpoint by its own config, as a loader would."""

import math
from collections.abc import Hashable
from pathlib import Path

from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.places import open_repository
from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.weights import Weights
from workbench.recipe.checkpoint_config import checkpoint_config
from workbench.recipe.recipe import Recipe
from workbench.schemes.floats import float_grid
from workbench.schemes.grids import Grid
from workbench.schemes.scheme import FULL
from workbench.targets import target_named
from workbench.targets.container import TensorSpec


class CheckpointWeights(Weights):
    """A checkpoint's weights, decoded, under the names of its source's layout."""

    def __init__(self, folder: Path, model: Model) -> None:
        """`model` is the one that the checkpoint was made from."""
        super().__init__(model.reader)
        checkpoint, layout = open_repository(folder), model.layout
        recipe = Recipe.from_json(checkpoint_config(checkpoint), checkpoint.name)
        self._layout, self._codec = layout, target_named(recipe.target).codec
        self.files = self._codec.container.open(checkpoint, self._codec.unindexed)
        self.assignment = {
            name: s for name, s in recipe.completed(self.files).resolved(layout).schemes.items() if s.quantized
        }
        schemes = set(self.assignment.values())
        self.target = recipe.configured_target.suited_to(schemes)
        if unknown := sorted(scheme.label for scheme in schemes if not self.target.rules.holds(scheme)):
            raise WorkbenchError(f"{folder} holds {unknown[0]}, which we cannot decode. Evaluate it in its runtime.")
        self._others = {tensor.name: self._codec.other_spec(tensor, layout) for tensor in layout.others}
        specs = [spec for layer in layout.layers for spec in self._specs(layer)]
        for spec in (*specs, *self._others.values()):
            found = self.files.tensors.get(spec.name)
            if found is None or found.shape != spec.whole_shape:
                raise WorkbenchError(
                    f"{folder} is not a quantization of {layout.name} as its config describes: it has no "
                    f"{spec.name} of shape {list(spec.whole_shape)}. Give the model that it was made from."
                )

    def tag(self, content: Layer | str) -> Hashable:
        return self

    def layer(self, layer: Layer) -> Tensor:
        tensors = [self._read(spec) for spec in self._specs(layer)]
        if layer.name in self.assignment:
            return self._codec.decode(tensors, self.assignment[layer.name])
        stored = self._codec.encode_plain(tensors[0], layer)
        return stored.T if layer.transposed else stored

    def tensor(self, name: str) -> Tensor:
        return self._read(self._others[name])

    def input_grid(self, layer: Layer) -> Grid | None:
        scheme = self.assignment.get(layer.name, FULL)
        scale = self._codec.decode_input_scale(self._read(self._specs(layer)[-1])) if scheme.calibrated else None
        return float_grid(scheme, scale) if scheme.act_bits < 16 else None

    def _specs(self, layer: Layer) -> list[TensorSpec]:
        return self._codec.specs(layer, self.assignment.get(layer.name, FULL), self._layout)

    def _read(self, spec: TensorSpec) -> Tensor:
        return self.files.read(spec.name, spec.slot * math.prod(spec.shape), spec.shape)
