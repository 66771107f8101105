"""What the probe keeps of each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import WorkbenchError
from workbench.text.sequences import Sequences

_TOP_TOKENS = 32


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
    # Files of versions 1 and 2 have neither of the next two.
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # [columns]: each one's mean square
    # [tokens, 3] for a layer or container: sequence, position and share of the tokens of greatest |g|^2 |x|^2.
    top_tokens: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def without_text(cls, priors: Mapping[str, float]) -> "Statistics":
        """Return statistics with one number for each layer in place of its columns, and one fold of no tokens."""
        rows = dict.fromkeys(priors, np.ones(1, np.float32))
        columns = {name: np.full((1, 1), prior, np.float32) for name, prior in priors.items()}
        return cls(rows, columns, {}, dict.fromkeys(priors, 0), ("no text",), (0,))

    @classmethod
    def from_sums(
        cls,
        layout: Layout,
        folds: Sequence[Sequences],
        rows: dict[str, np.ndarray],
        columns: dict[str, np.ndarray],
        token_weights: dict[str, np.ndarray],
        coverage: Mapping[str, int],
        inputs: Mapping[str, np.ndarray],
        token_costs: Mapping[str, np.ndarray],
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
        inputs = {key: found / np.float32(sum(tokens)) for key, found in inputs.items()}
        top_tokens = {key: _top_tokens(costs[: sum(map(len, folds))]) for key, costs in token_costs.items()}
        domains = tuple(fold.domains[0] for fold in folds)
        return cls(rows, columns, token_weights, counts, domains, tokens, {}, inputs, top_tokens)

    @property
    def has_text(self) -> bool:
        return bool(sum(self.fold_tokens))

    @property
    def fold_shares(self) -> np.ndarray:
        if not self.has_text:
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

    def row_importance(self, layer: Layer) -> np.ndarray:
        """How a layer's importance is shared among its rows."""
        parts = [self.rows[key] * (self.fold_shares @ self.columns[key]).sum() for key in self.keys_of(layer)]
        return ((total := np.sum(parts, axis=0) + 1e-30) / total.sum()).astype(np.float32)

    def input_energy(self, layer: Layer) -> np.ndarray:
        """The mean square of each input channel over all tokens, of which an expert sees only some."""
        if not self.inputs:
            raise WorkbenchError("This analysis is from an earlier release, which kept no inputs. Analyze again.")
        found = (self.inputs[key] for key in self.keys_of(layer) if key in self.inputs)
        return sum(found, np.zeros(layer.columns, np.float32))


def _top_tokens(costs: np.ndarray) -> np.ndarray:
    order = np.argsort(-costs, axis=None, kind="stable")[:_TOP_TOKENS]
    shares = costs.ravel()[order] / max(costs.sum(dtype=float), 1e-60)
    return np.stack([*np.unravel_index(order, costs.shape), shares], 1).astype(np.float32)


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
