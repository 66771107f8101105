"""Why a layer is fragile: the input channels, output rows, weights and tokens that carry its predicted KL."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layer
from workbench.model.model import Model
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.text.sequences import Sequences
from workbench.util.console import HtmlRepr, Table, paragraphs, visible

if TYPE_CHECKING:
    import pandas as pd

_BITS, _GROUP_SIZES = 4, (64, 32, 128)
_OUTLIERS, _SHOWN, _PRINTED = 32, 5, 3
_BEFORE, _AFTER = 12, 4  # Tokens of context.
_BINS = 160
_MOST = 0.9  # The share of the cost whose carriers are counted.


class Histogram(NamedTuple):
    """A layer's weights, in steps of the grid of its median group."""

    counts: np.ndarray
    edges: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(HtmlRepr):
    """Made by `Sensitivity.explain`. Each frame has the largest `share` of the layer's predicted KL first."""

    layer: str
    scheme: Scheme
    channels: pd.DataFrame
    rows: pd.DataFrame
    outliers: pd.DataFrame  # The largest weight of each of the costliest groups.
    tokens: pd.DataFrame
    histogram: Histogram | None  # None if the weights were not at hand.
    notes: list[str]

    @property
    def summary(self) -> str:
        words = [
            f"{carriers(frame['share'].to_numpy()):,} of {len(frame):,} {kind}"
            for frame, kind in ((self.channels, "input channels"), (self.rows, "output rows"))
        ]
        sentence = f"{_MOST:.0%} of the predicted KL lies in {words[0]}, and in {words[1]}."
        if len(self.tokens):
            sentence += f" The {len(self.tokens)} costliest tokens carry {_share(self.tokens['share'].sum())} of it."
        return sentence

    def tables(self, most: int = _SHOWN) -> dict[str, Table]:
        """Return the first rows of each frame as text, by title."""
        channels = [(x.channel, _share(x.share), _number(x.input_rms)) for x in self.channels[:most].itertuples()]
        outliers = [
            (x.row, x.channel, _number(x.weight), _number(x.step_ratio), f"{x.zeroed:.0%}", _share(x.share))
            for x in self.outliers[:most].itertuples()
        ]
        tokens = [
            (visible(x.token), visible(x.context), x.domain, x.position, _share(x.share))
            for x in self.tokens[:most].itertuples()
        ]
        of_groups = "its group's step over the usual", "rounded to zero", "share"
        return {
            "Input channels": Table(("channel", "share", "RMS of its input"), channels, ()),
            "Output rows": Table(
                ("row", "share"), [(x.row, _share(x.share)) for x in self.rows[:most].itertuples()], ()
            ),
            "The largest weight of the costliest groups": Table(("row", "channel", "weight", *of_groups), outliers, ()),
            "Tokens": Table(("token", "in context", "text", "position", "share"), tokens, (0, 1, 2)),
        }

    def __repr__(self) -> str:
        titled = (f"{title}\n{table}" for title, table in self.tables(_PRINTED).items() if table.rows)
        return paragraphs(f"{self.layer} at {self.scheme.label}: {self.summary}", *titled, "\n".join(self.notes))


def carriers(shares: np.ndarray) -> int:
    """Return how few of these shares, which are in descending order, make up most of the whole."""
    return min(len(shares), int(np.searchsorted(np.cumsum(shares), _MOST)) + 1)


def _share(value: float) -> str:
    return f"{value:.1%}" if value >= 0.001 else f"{value:.3%}"


def _number(value: float) -> str:
    return "" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def explanation_of(layer: Layer, statistics: Statistics, text: Sequences, model: Model | None) -> Explanation:
    import pandas as pd

    scheme = Scheme(_BITS, next((size for size in _GROUP_SIZES if layer.columns % size == 0), -1))
    importance, row_importance = statistics.importance(layer), statistics.row_importance(layer)
    assert importance is not None
    names = ["row", "channel", "weight", "step_ratio", "zeroed", "share"]
    by_channel, by_row, outliers, histogram, notes = importance, row_importance, pd.DataFrame(columns=names), None, []
    if model:
        by_channel, by_row, columns, histogram = _from_weights(layer, scheme, statistics, model)
        outliers = pd.DataFrame(dict(zip(names, columns, strict=True)))
    else:
        notes.append(
            "The model is not at hand, so all weights are taken to have the same error, and tokens are numbers."
        )
    if not statistics.coverage[layer.name]:
        notes.append("No calibration token reached this layer, so its statistics are estimates.")
    if layer.container:
        notes.append("The tokens are those that matter most to all of this block's routed experts together.")
    if not statistics.inputs:
        notes.append(
            "This analysis is from an earlier release, which kept no inputs or tokens. Analyze again for them."
        )

    def ranked(kind: str, costs: np.ndarray, **more: Any) -> pd.DataFrame:
        frame = pd.DataFrame({kind: np.arange(len(costs)), "share": _shares(costs), **more})
        return frame.sort_values("share", ascending=False, kind="stable", ignore_index=True)

    rms = np.sqrt(statistics.input_energy(layer)) if statistics.inputs else np.nan
    channels = ranked("channel", by_channel, importance=_shares(importance), input_rms=rms)
    rows = ranked("row", by_row, importance=_shares(row_importance))
    tokens = _tokens(statistics.top_tokens.get(layer.container or statistics.keys_of(layer)[-1]), text, model)
    return Explanation(layer.name, scheme, channels, rows, outliers, tokens, histogram, notes)


def _shares(costs: np.ndarray) -> np.ndarray:
    return (costs := costs.astype(float) + 1e-300) / costs.sum()


def _from_weights(
    layer: Layer, scheme: Scheme, statistics: Statistics, model: Model
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], Histogram]:
    """Return the predicted KL by channel and by row, the columns of the outliers' frame, and the histogram."""
    import torch

    from workbench.schemes.grids import SymmetricGrid
    from workbench.schemes.nearest import grouped, rtn

    weight, grid = model.reader.weight(layer).cpu(), SymmetricGrid(scheme, torch.float32)
    rounded = rtn(weight, grid)
    uses = [
        (statistics.rows[key], statistics.fold_shares @ statistics.columns[key]) for key in statistics.keys_of(layer)
    ]
    costs = rounded.values().sub_(weight).square_()
    costs *= sum(torch.outer(*(weight.new_tensor(side) for side in use)) for use in uses)
    by_group, steps = grouped(costs, grid).sum(2), rounded.scales.scale[..., 0].abs()
    shares, places = by_group.flatten().topk(min(_OUTLIERS, by_group.numel()))
    rows, groups = places // by_group.shape[1], places % by_group.shape[1]
    members = grouped(weight, grid)[rows, groups]
    channels = groups * members.shape[1] + members.abs().argmax(1)
    zeroed = (grouped(rounded.codes, grid)[rows, groups] == grid.half).float().mean(1)
    usual, total = steps.median(), by_group.sum().clamp(min=1e-38)
    columns = rows, channels, weight[rows, channels], steps[rows, groups] / usual, zeroed, shares / total
    histogram = Histogram(*np.histogram((weight / usual).numpy(), _BINS))
    return costs.sum(0).numpy(), costs.sum(1).numpy(), [column.numpy() for column in columns], histogram


def _tokens(top: np.ndarray | None, text: Sequences, model: Model | None) -> pd.DataFrame:
    import pandas as pd

    def words(tokens: np.ndarray) -> str:
        if model is None:
            return "".join(f" {token}" for token in tokens)
        from workbench.model.sampling import spelled

        return spelled(model.tokenizer, tokens.tolist())

    rows = []
    for *place, share in [] if top is None else top.tolist():
        sequence, position = map(int, place)
        own, start = text.tokens[sequence], max(0, position - _BEFORE)
        before, token, after = map(words, np.split(own[: position + 1 + _AFTER], [start, position, position + 1])[1:])
        context = f"{'…' * (start > 0)}{before}⟦{token}⟧{after}"
        rows.append((token, share, context, text.domains[sequence], sequence, position))
    return pd.DataFrame(rows, columns=["token", "share", "context", "domain", "sequence", "position"])
