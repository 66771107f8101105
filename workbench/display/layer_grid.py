"""Layers arranged by role and block: the shape of every heat map."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.sensitivity.table import Sensitivity
from workbench.util.names import brief


class Cell(NamedTuple):
    row: int
    block: int | None  # None: outside the blocks, as the embedding is. Such a cell fills its row.
    layers: list[Layer]

    @property
    def experts(self) -> int:
        return len({layer.expert for layer in self.layers} - {None})

    @property
    def name(self) -> str:
        first = self.layers[0]
        if first.container:
            one_role = all(layer.role == first.role for layer in self.layers)
            return (one_role and first.projection) or first.container
        return brief((layer.name for layer in self.layers), 1)

    def scheme(self, assignment: Assignment) -> Scheme:
        """The commonest among its layers. They differ only in maps that no runtime loads."""
        return Counter(assignment.get(layer.name, FULL) for layer in self.layers).most_common(1)[0][0]


class LayerGrid(NamedTuple):
    roles: list[str]
    blocks: int
    cells: list[Cell]

    @classmethod
    def of(cls, layers: Iterable[Layer], blocks: int, groups: Mapping[str, object] | None = None) -> "LayerGrid":
        """A block's experts fold into one cell, or into one per projection if `groups` tells them apart."""
        layers = list(layers)
        kinds = {(x.container, (groups or {}).get(x.name)) for x in layers if x.container}
        folded = len(kinds) == len({container for container, _ in kinds})
        repeats = Counter((x.block, x.role) for x in layers if not x.container)
        places: dict[tuple[str, int | None], list[Layer]] = {}
        for layer in layers:
            role = layer.role.replace("expert_", "experts ").replace("shared_", "shared ")
            if layer.container and folded:
                role = "experts"
            elif layer.block is not None and repeats[layer.block, layer.role] > 1:
                role = ".".join(layer.name.split(".")[-2:])
            places.setdefault((role, layer.block), []).append(layer)
        roles = list(dict.fromkeys(role for role, _ in places))
        return cls(roles, blocks, [Cell(roles.index(role), block, own) for (role, block), own in places.items()])

    @classmethod
    def of_decoder(cls, sensitivity: Sensitivity) -> "LayerGrid":
        return cls.of((layer for layer in sensitivity.layers if layer.in_decoder), sensitivity.layout.blocks)

    @classmethod
    def of_recipes(cls, layout: Layout, *assignments: Assignment) -> "LayerGrid":
        """The decoder's Linears, the embedding, the head, and whatever else is quantized."""
        layers = [
            x
            for x in layout.layers
            if x.in_decoder or x.is_input_embedding or x.kind == "head" or any(x.name in own for own in assignments)
        ]
        return cls.of(layers, layout.blocks, {x.name: tuple(a.get(x.name) for a in assignments) for x in layers})

    def fold_kl(self, sensitivity: Sensitivity, scheme: Scheme, rounding: str = "rtn") -> np.ndarray:
        """Predicted KL [cells, folds], summed over each cell's layers."""
        table, index = sensitivity.fold_kl(scheme, rounding), sensitivity.index
        return np.array([table[[index[x.name] for x in c.layers if x.name in index]].sum(0) for c in self.cells])

    def kl(
        self, sensitivity: Sensitivity, scheme: Scheme, rounding: str = "rtn", domain: str | None = None
    ) -> np.ndarray:
        if domain not in (None, *sensitivity.domains):
            raise WorkbenchError(f"The analysis has no domain {domain!r}. Use one of {', '.join(sensitivity.domains)}.")
        statistics = sensitivity.statistics
        shares = statistics.fold_shares * [domain in (None, own) for own in statistics.fold_domains]
        return self.fold_kl(sensitivity, scheme, rounding)[:, shares > 0] @ (shares[shares > 0] / shares.sum())
