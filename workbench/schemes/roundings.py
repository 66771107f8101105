"""One object for each rounding. Importing this does not import torch.

A rounding says what it needs, and `rounding/quantizer.py` collects that and caches the results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Grid, Quantized


class Curvature(Protocol):
    """The matrices of the loss trace(G E H E^T) for a weight error E. None where none was collected."""

    tokens: int  # That they were summed over.

    def input_hessian(self, layer: Layer) -> Tensor | None: ...

    def output_hessian(self, layer: Layer) -> Tensor | None: ...


class Rounding(ABC):
    name: str
    summary: str  # For the model card.
    typical_kl_ratio: float  # Its KL over rtn's, used until a search has measured it on the model at hand.
    typical_ratio_alone = 1.0  # The same for a layer that goes through `round`.
    needs_analysis = True
    needs_hessians = False  # They take a pass of the model, after which `round_with_hessians` is called.

    @abstractmethod
    def round(self, weight: Tensor, grid: Grid, importance: Tensor | None) -> Quantized:
        """Rows of one layer. `importance` [columns] is None without an analysis, or if no text reached the layer."""

    def needs_output_hessian(self, layer: Layer, scheme: Scheme, tokens: int) -> bool:
        return False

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
    typical_kl_ratio = typical_ratio_alone = 0.8

    def round(self, weight: Tensor, grid: Grid, importance: Tensor | None) -> Quantized:
        from workbench.schemes.nearest import rtn, weighted

        return rtn(weight, grid) if importance is None else weighted(weight, grid, importance)


class Gptq(Weighted):
    name = "gptq"
    summary = "rounding errors are fed forward to the weights not yet rounded, under measured statistics"
    typical_kl_ratio = 0.4
    needs_hessians = True

    def needs_output_hessian(self, layer: Layer, scheme: Scheme, tokens: int) -> bool:
        """A gate's outputs are hardly correlated, an expert sees too few tokens, and 8 bits leave little to gain."""
        return layer.kind == "linear" and not layer.role.endswith("gate") and scheme.bits < 8 and layer.rows <= tokens

    def round_with_hessians(
        self, weights: Mapping[Layer, Tensor], grids: Mapping[Layer, Sequence[Grid]], curvature: Curvature
    ) -> Iterator[tuple[Layer, Quantized]]:
        from workbench.schemes import gptq

        batches: dict[tuple[Scheme, bool], dict[Layer, tuple[Grid, gptq.Factor]]] = {}
        rows: dict[Layer, gptq.RowFactor] = {}
        for layer in weights:
            if (inputs := curvature.input_hessian(layer)) is None:
                continue
            groups = [grid.scheme.group_size if grid.scales_by_group else None for grid in grids[layer]]
            # An expert sees few tokens, and feedback in a tied embedding adds to the error of its look-ups.
            least = gptq.LEAST_DAMPING if layer.kind == "linear" else gptq.CAUTIOUS_DAMPING
            factors = {
                group: gptq.factorise(inputs, group=group, tokens=curvature.tokens if group else 0, least=least)
                for group in set(groups)
            }
            if not all(factors.values()):
                continue
            outputs = curvature.output_hessian(layer)
            if outputs is not None and (row_factor := gptq.factorise_rows(outputs, curvature.tokens)):
                rows[layer] = row_factor
            for grid, factor in zip(grids[layer], filter(None, map(factors.get, groups)), strict=True):
                two_sided = layer in rows and self.needs_output_hessian(layer, grid.scheme, curvature.tokens)
                batches.setdefault((grid.scheme, two_sided), {})[layer] = grid, factor
        for (_, two_sided), batch in batches.items():
            own_grids, columns = zip(*batch.values(), strict=True)
            problem = [weights[layer] for layer in batch], own_grids, columns
            solved = gptq.two_sided_gptq(*problem, [rows[x] for x in batch]) if two_sided else gptq.gptq(*problem)
            yield from zip(batch, solved, strict=True)


RTN, GPTQ = Nearest(), Gptq()
ROUNDINGS: dict[str, Rounding] = {rounding.name: rounding for rounding in (RTN, Weighted(), GPTQ)}


def rounding_named(name: str) -> Rounding:
    if (rounding := ROUNDINGS.get(str(name).strip().lower())) is None:
        raise WorkbenchError(f"Unknown rounding {name!r}. Use one of {', '.join(ROUNDINGS)}.")
    return rounding
