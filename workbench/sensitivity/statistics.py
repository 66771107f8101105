"""What the probe keeps of each layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import WorkbenchError
from workbench.text.sequences import Sequences


def head_key(embedding: str) -> str:
    """A tied embedding has two sets of statistics: as a table, and under this key as the head."""
    return f"{embedding}@head"


@dataclass(frozen=True, eq=False)
class Statistics:
    rows: Mapping[str, np.ndarray]  # [rows], summing to 1
    columns: Mapping[str, np.ndarray]  # [folds, columns], scaled so that each fold predicts KL by itself
    token_weights: Mapping[str, np.ndarray]  # [sequences, length]: |g|^2 over its mean, for a layer or container
    coverage: Mapping[str, int]  # Tokens that reached each layer.
    fold_domains: tuple[str, ...]
    fold_tokens: tuple[int, ...]
    weights: Mapping[str, float] = field(default_factory=dict)  # By domain. Empty if all tokens count alike.

    @classmethod
    def from_sums(
        cls,
        layout: Layout,
        folds: Sequence[Sequences],
        rows: dict[str, np.ndarray],
        columns: dict[str, np.ndarray],
        token_weights: dict[str, np.ndarray],
        coverage: Mapping[str, int],
    ) -> "Statistics":
        if broken := [key for key in rows if not np.isfinite(rows[key].sum() + columns[key].sum())]:
            raise WorkbenchError(f"The gradients of {broken[0]} are not finite. Set WORKBENCH_DTYPE=float32.")
        tokens = tuple(fold.tokens.size for fold in folds)
        scale = 1 / (2 * np.array(tokens, dtype=np.float32))[:, None]
        rows = {key: (found + 1e-30) / (found + 1e-30).sum() for key, found in rows.items()}
        columns = {key: found * scale for key, found in columns.items()}
        token_weights = over_their_mean(token_weights, sum(map(len, folds)))
        for layer in layout.layers:
            if layer.in_decoder and layer.name not in rows:
                rows[layer.name] = np.full(layer.rows, 1 / layer.rows, dtype=np.float32)
                level = _rarely_used_level(layer, layout, columns, coverage)
                columns[layer.name] = np.full((len(folds), layer.columns), level, dtype=np.float32)
        counts = {key: coverage.get(key, 0) for key in rows}
        return cls(rows, columns, token_weights, counts, tuple(fold.domains[0] for fold in folds), tokens)

    @property
    def data_free(self) -> bool:
        """No text was run. Each layer's `columns` is then one number: its KL for each unit of squared weight error."""
        return not sum(self.fold_tokens)

    @property
    def fold_shares(self) -> np.ndarray:
        if self.data_free:
            return np.ones(1)
        shares, domains = np.array(self.fold_tokens, dtype=float), np.array(self.fold_domains)
        for domain in self.weights.keys() & set(self.fold_domains):
            shares[domains == domain] *= self.weights[domain] / shares[domains == domain].sum()
        return shares / shares.sum()

    def weighted(self, sequences: Sequences) -> "Statistics":
        """Return the statistics under the weights of the domains of the sequences that were probed."""
        if not sequences.weights:
            return self
        factors = np.ones((max(map(len, self.token_weights.values()), default=len(sequences)), 1))
        factors[: len(sequences), 0] = sequences.factors  # Those of a supplement follow.
        token_weights = {key: _compact(found * factors) for key, found in self.token_weights.items()}
        return replace(self, token_weights=token_weights, weights=sequences.weights)

    def keys_of(self, layer: Layer) -> list[str]:
        return [key for key in (layer.name, head_key(layer.name)) if key in self.rows]

    def look_ups(self, layer: Layer) -> np.ndarray | None:
        """Return what each column of a tied embedding costs in look-ups, over what all of them cost in the head."""
        if len(keys := self.keys_of(layer)) < 2:
            return None
        as_table, as_head = (self.fold_shares @ self.columns[key] for key in keys)
        return (as_table / max(as_head.sum(), 1e-6 * as_table.sum(), 1e-30)).astype(np.float32)

    def importance(self, layer: Layer) -> np.ndarray | None:
        """What a unit of squared error costs in each column; None for a layer that text does not reach."""
        keys = self.keys_of(layer)
        return (self.fold_shares @ sum(self.columns[key] for key in keys)).astype(np.float32) if keys else None


def over_their_mean(token_weights: Mapping[str, np.ndarray], sequences: int | None = None) -> dict[str, np.ndarray]:
    """Divide by the mean of the first `sequences`, or of all."""
    return {key: _compact(found / max(found[:sequences].mean(), 1e-30)) for key, found in token_weights.items()}


def _compact(weights: np.ndarray) -> np.ndarray:
    return np.minimum(weights, 60_000).astype(np.float16)


def _rarely_used_level(
    layer: Layer, layout: Layout, columns: Mapping[str, np.ndarray], coverage: Mapping[str, int]
) -> float:
    """An expert that no token reached is scored as if one had, at its siblings' cost per token.

    Any other layer that no gradient reached, such as an indexer's, is scored as the most sensitive one.
    """
    if (placement := placement_of(layout)) and placement.module(layer) is None:
        return 0.0  # Such as the keys and values of a block that shares another's.
    if layer.kind != "expert":
        return max((float(columns[x.name].mean()) for x in layout.layers if coverage.get(x.name)), default=1.0)
    siblings = [x.name for x in layout.fused.get(layer.fused or "", ()) if x.role == layer.role]
    reached = [name for name in siblings if coverage.get(name)]
    return sum(float(columns[name].mean()) for name in reached) / max(1, sum(coverage[name] for name in reached))


# Sensitivity without running the model: relative weight error, weighed by what layers of a role usually cost.

# KL in nats for a unit of squared relative error in all blocks, rounded from an analysis of SmolLM2-135M.
_BY_ROLE = {"q": 1.5, "k": 1.5, "o": 1.5, "gate": 2.5, "up": 3.5, "gate_up": 6.0, "down": 4.0, "v": 4.0, "qkv": 7.0}
_OTHER_ROLE, _HEAD, _EMBEDDING = 4.0, 8.0, 1.0
_FIRST_BLOCKS, _LAST_BLOCK = 1.5, 3.0  # Factors for the first tenth of the blocks, and for the very last.


def role_priors(layout: Layout) -> Statistics:
    siblings = Counter((layer.block, layer.role) for layer in layout.layers if layer.kind == "expert")

    def prior(layer: Layer) -> float:
        if layer.block is None:
            return _HEAD if layer.kind == "head" or layout.tied else _EMBEDDING
        role = _BY_ROLE.get(layer.role.removeprefix("expert_").removeprefix("shared_"), _OTHER_ROLE)
        ends = _FIRST_BLOCKS if layer.block < layout.blocks / 10 else 1.0
        ends = _LAST_BLOCK if layer.block == layout.blocks - 1 else ends
        # Routed experts share one role's cost among them.
        return role * ends / layout.blocks / siblings.get((layer.block, layer.role), 1)

    layers = [layer for layer in layout.layers if layer.in_decoder or layer.kind in ("embedding", "head")]
    rows = dict.fromkeys((layer.name for layer in layers), np.ones(1, np.float32))
    columns = {layer.name: np.full((1, 1), prior(layer), np.float32) for layer in layers}
    return Statistics(rows, columns, {}, dict.fromkeys(rows, 0), ("no text",), (0,))
