"""KL of written checkpoints, all on the same sequences."""

from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file

from workbench.evaluation.measurement import Interval
from workbench.model.checkpoint_weights import CheckpointWeights, written_weights
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.targets.weights import ReplacedWeights, Weights
from workbench.text.sequences import Sequences

DECODED = "decoded"  # A folder beside a checkpoint, with the weights as its own tool decodes them.


class Scorer:
    def __init__(self, model: Model, sequences: Sequences) -> None:
        self._model, self.sequences = model, sequences
        self._references: dict[Model, Reference] = {}

    def kl(self, checkpoint: Path) -> list[float]:
        """By sequence, of the decoded weights in float32."""
        weights = self._weights(checkpoint)
        # A checkpoint that unties the head needs a model with a place for it.
        model = self._model.matching(weights.layout) if isinstance(weights, CheckpointWeights) else self._model
        if model not in self._references:
            self._references[model] = Reference(model.runner, self.sequences)
        return self._references[model].compare(weights).kl.mean(1).tolist()

    def by_domain(self, kl: list[float]) -> dict[str, float]:
        domains = np.array(self.sequences.domains)
        return {name: float(np.mean(np.array(kl)[domains == name])) for name in dict.fromkeys(self.sequences.domains)}

    def _weights(self, checkpoint: Path) -> Weights:
        if (decoded := checkpoint.with_name(DECODED)).exists():
            tensors = {k: v for file in decoded.glob("*.safetensors") for k, v in load_file(file).items()}
            layers = (layer for layer in self._model.layout.layers if layer.block is not None)
            return ReplacedWeights(self._model.reader, {x.name: tensors[f"{x.name}.weight"] for x in layers})
        return written_weights(checkpoint, self._model)


def size_of(checkpoint: Path) -> int:
    """Of its weight files. A tool that ran in float32 is not charged for saving plain tensors that way."""
    size = sum(file.stat().st_size for kind in ("safetensors", "gguf") for file in checkpoint.rglob(f"*.{kind}"))
    if checkpoint.with_name(DECODED).exists():
        for file in checkpoint.rglob("*.safetensors"):
            with safe_open(file, "pt") as opened:
                tensors = map(opened.get_slice, opened.keys())
                size -= sum(2 * int(np.prod(x.get_shape())) for x in tensors if x.get_dtype() == "F32")
    return size


def gain(other: list[float], ours: list[float]) -> str:
    """With its paired 95% interval."""
    return "{:+.4f} ({:+.4f} to {:+.4f})".format(*Interval.of(np.array(other) - ours))
