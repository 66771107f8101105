"""One object for each rounding. Importing this does not import torch.

A rounding says what it needs, and `rounding/quantizer.py` collects that and caches the results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.util.content import content_key

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.factors import Curvature
    from workbench.schemes.grids import Grid, Quantized


MOST_OUTPUTS = 16_384  # A larger G and its factors would take more memory than all else in a block.
# KL under gptq over rtn's. Attention reads strongly correlated inputs, and its queries and keys act in few directions.
_TYPICAL_BY_ROLE = {"q": 0.12, "k": 0.12, "qkv": 0.15, "v": 0.25}
_TUNED_BELOW = 3.6  # Bits per weight.
TUNING_STEPS = 64  # At most.


class Rounding(ABC):
    name: str
    summary: str  # For the model card.
    typical_kl_ratio: float  # Its KL over rtn's, used until a search has measured it on the model at hand.
    needs_analysis = True
    needs_hessians = False  # They take a pass of the model, after which `round_with_hessians` is called.
    checked = False  # Whether a result of `round_with_hessians` must beat that of `round` on held-out text.

    @property
    def per_layer(self) -> Rounding:
        """The part of it that does not depend on the recipe. Searches, predictions and baselines go by that."""
        return self

    @property
    def built_in(self) -> bool:
        """Whether its name says what it does, in stored studies and analyses."""
        return type(self) in (Nearest, Weighted, Gptq, Tuned) and not vars(self)

    @property
    def identity(self) -> str:
        """Rounded layers are used again only under the same one. Any edit to its code or settings changes it."""
        return f"{self.name} {content_key(self)}"

    @abstractmethod
    def round(self, weight: Tensor, grid: Grid, importance: Tensor | None) -> Quantized:
        """Rows of one layer. `importance` [columns] is None without an analysis, or if no text reached the layer."""

    def needs_output_hessian(self, layer: Layer, scheme: Scheme, tokens: int) -> bool:
        return False

    def typical_ratio(self, layer: Layer, tied: bool) -> float:
        """Return its KL over rtn's for a layer on which that has not been measured. `tied` is of the model's head."""
        return self.typical_kl_ratio

    def round_with_hessians(
        self, weights: Mapping[Layer, Tensor], grids: Mapping[Layer, Sequence[Grid]], curvature: Curvature
    ) -> Iterator[tuple[Layer, Quantized]]:
        """Layers of one shape, each on all of its grids. A layer that is left out goes through `round`."""
        return iter(())


class Nearest(Rounding):
    name = "rtn"
    summary = "each weight goes to the nearest point of its grid, without data"
    typical_kl_ratio = 1.0
    needs_analysis = False

    def round(self, weight: Tensor, grid: Grid, importance: Tensor | None) -> Quantized:
        from workbench.schemes.nearest import rtn

        return rtn(weight, grid)


class Weighted(Rounding):
    name = "weighted"
    summary = "each group's scale is searched under the measured importance of its inputs"
    typical_kl_ratio = 0.8

    def round(self, weight: Tensor, grid: Grid, importance: Tensor | None) -> Quantized:
        from workbench.schemes.nearest import rtn, weighted

        return rtn(weight, grid) if importance is None else weighted(weight, grid, importance)


class Gptq(Weighted):
    name = "gptq"
    summary = "rounding errors are fed forward to the weights not yet rounded, under measured statistics"
    typical_kl_ratio = 0.5
    needs_hessians = checked = True

    def typical_ratio(self, layer: Layer, tied: bool) -> float:
        if layer.kind == "embedding" and not tied:  # Error feedback does nothing for a table that is only looked up.
            return Weighted.typical_kl_ratio
        return _TYPICAL_BY_ROLE.get(layer.role, self.typical_kl_ratio)

    def needs_output_hessian(self, layer: Layer, scheme: Scheme, tokens: int) -> bool:
        """A gate's outputs are hardly correlated, an expert sees too few tokens, and 8 bits leave little to gain."""
        correlated = layer.kind == "linear" and not layer.role.endswith("gate")
        return correlated and scheme.bits < 8 and layer.rows <= MOST_OUTPUTS and 2 * layer.rows < tokens

    def round_with_hessians(
        self, weights: Mapping[Layer, Tensor], grids: Mapping[Layer, Sequence[Grid]], curvature: Curvature
    ) -> Iterator[tuple[Layer, Quantized]]:
        from workbench.schemes.gptq import round_together

        return round_together(weights, grids, curvature, self.needs_output_hessian)


class Tuned(Gptq):
    name = "tuned"
    summary = (
        "gptq, after which each layer is corrected for the error that reaches it, and the stored scales and norms are "
        "tuned on KL"
    )

    @property
    def per_layer(self) -> Rounding:
        return GPTQ


RTN, GPTQ, TUNED = Nearest(), Gptq(), Tuned()
ROUNDINGS: dict[str, Rounding] = {rounding.name: rounding for rounding in (RTN, Weighted(), GPTQ, TUNED)}


def usual_rounding(searched_as: str, bpw: float) -> str:
    """Return the rounding of a recipe that was searched under the default one, and has these bits per weight."""
    return TUNED.name if searched_as == GPTQ.name and bpw < _TUNED_BELOW else searched_as


def rounding_named(name: str) -> Rounding:
    if (rounding := ROUNDINGS.get(str(name).strip().lower())) is None:
        raise WorkbenchError(f"Unknown rounding {name!r}. Use one of {', '.join(ROUNDINGS)}.")
    return rounding
