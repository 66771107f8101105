"""What is measured of one set of weights, by sequence of text, and means of that with their uncertainty."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pydantic

from workbench.text.sequences import Sequences, sequence_factors
from workbench.util.console import Table, nats

if TYPE_CHECKING:
    from workbench.model.divergence import TokenScores


class Behaviour(pydantic.BaseModel, frozen=True):
    """Greedy answers beside the source's. The lists have a value for each request."""

    limit: pydantic.PositiveInt  # Of an answer's tokens.
    agreed: list[pydantic.NonNegativeInt] = pydantic.Field(min_length=1)  # Tokens before the first that differs.
    source_lengths: list[pydantic.PositiveInt] = pydantic.Field(min_length=1)
    runaway: list[bool] = pydantic.Field(
        min_length=1
    )  # Whether it loops, or goes on where the source's has long ended.

    @property
    def figures(self) -> dict[str, float]:
        return {"agreed_tokens": float(np.mean(self.agreed)), "runaway_share": float(np.mean(self.runaway))}

    @property
    def words(self) -> str:
        return (
            f"Greedy answers to {len(self.agreed)} short requests were cut off at {self.limit} tokens, and the "
            f"source's have {np.mean(self.source_lengths):.0f} on average. An answer never stops if it reaches that "
            "limit where the source's ends within half of it."
        )


class Measurement(pydantic.BaseModel, frozen=True):
    """The record under reports, comparisons and families. The lists have a value for each sequence."""

    name: str
    bytes: int = pydantic.Field(gt=0, lt=2**62)
    kl: list[pydantic.FiniteFloat]
    top1: list[pydantic.FiniteFloat]
    loss: list[float]  # Mean -log p of the text. Infinite if the model rules out one of its tokens.
    kl_p99: pydantic.FiniteFloat  # Over all tokens.
    # The relative error of the hidden state after each block. Reports before 3 and comparisons before 2 have none.
    error_by_block: list[float] = []
    behaviour: Behaviour | None = None  # Those have none either, nor have baselines and streamed models.

    @property
    def behaviour_figures(self) -> dict[str, float | None]:
        return {"agreed_tokens": None, "runaway_share": None, **(self.behaviour.figures if self.behaviour else {})}

    @staticmethod
    def figures(scores: "TokenScores", sequences: Sequences) -> dict[str, Any]:
        """Return the fields that come from the scores of its tokens."""
        by_token = {"kl": scores.kl, "top1": scores.agrees, "loss": scores.loss}
        means = {name: values.mean(1).tolist() for name, values in by_token.items()}
        tail = float(np.quantile(scores.kl[sequences.mask], 0.99))
        return means | {"kl_p99": tail, "error_by_block": list(scores.error_by_block)}


class Interval(NamedTuple):
    """A mean over sequences with its 95% t-interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, factors: np.ndarray | float = 1.0) -> "Interval":
        """`factors` are what each sequence counts for. They average 1."""
        from scipy.special import stdtrit

        mean, count = float((values * factors).mean()), len(values)
        if count < 2:
            return cls(mean, -math.inf, math.inf)
        reach = float(stdtrit(count - 1, 0.975) * ((values - mean) * factors).std(ddof=1)) / math.sqrt(count)
        return cls(mean, mean - reach, mean + reach)

    @classmethod
    def weighted(
        cls,
        values: Sequence[float] | np.ndarray,
        domains: Sequence[str],
        weights: Mapping[str, float],
        only: str | None = None,
    ) -> "Interval":
        """Return the mean of a value for each sequence: over all by the weights of their domains, or over `only` one
        domain.
        """
        own = np.array([value for value, domain in zip(values, domains, strict=True) if only in (None, domain)])
        return cls.of(own, sequence_factors(domains, weights) if only is None else 1.0)

    def text(self, sign: str = "") -> str:
        """Return the mean and the interval, to the same decimal place."""
        mean = nats(self.mean, sign)
        style = f"{sign}.1e" if "e" in mean else f"{sign}.{len(mean.partition('.')[2])}f"
        return f"{mean} [{self.low:{style}}, {self.high:{style}}]"

    @classmethod
    def in_row(cls, row: Mapping[str, Any], key: str) -> "Interval":
        return cls(row[key], row[f"{key}_low"], row[f"{key}_high"])

    def from_zero(self) -> "Interval":
        """Cut the interval at zero, for what cannot be negative, as KL."""
        return self._replace(low=max(self.low, min(self.mean, 0.0)))


@np.errstate(invalid="ignore")  # A loss may be infinite.
def perplexity(loss: Sequence[float], domains: Sequence[str], weights: Mapping[str, float], only: str | None) -> float:
    return math.exp(min(700, Interval.weighted(loss, domains, weights, only).mean))


def kl_by_domain(measurements: Sequence[Measurement], domains: Sequence[str]) -> Table:
    """Return a table of mean KL on each kind of text. It has no rows if there is only one kind."""
    kinds = list(dict.fromkeys(domains))
    rows = [
        (own.name, *(nats(Interval.weighted(own.kl, domains, {}, kind).mean) for kind in kinds)) for own in measurements
    ]
    return Table(("KL by kind of text", *kinds), rows if kinds[1:] else [])


def behaviour_table(by_name: Mapping[str, Behaviour | None]) -> Table:
    rows = [
        (name, f"{np.mean(own.agreed):.1f}", f"{np.mean(own.runaway):.0%} ({sum(own.runaway)} of {len(own.runaway)})")
        for name, own in by_name.items()
        if own
    ]
    return Table(("greedy answers of", "tokens before they leave the source's", "loop or never stop"), rows)
