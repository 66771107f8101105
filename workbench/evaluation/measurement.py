"""What is measured of one set of weights, by window of text, and means of that with their uncertainty."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pydantic

from workbench.text.windows import Windows, window_factors

if TYPE_CHECKING:
    from workbench.model.divergence import TokenScores


class Measurement(pydantic.BaseModel, frozen=True):
    """The record under reports, comparisons and families. The lists have a value for each window."""

    name: str
    bytes: int = pydantic.Field(gt=0, lt=2**62)
    kl: list[pydantic.FiniteFloat]
    top1: list[pydantic.FiniteFloat]
    loss: list[float]  # Mean -log p of the text. Infinite if the model rules out one of its tokens.
    kl_p99: pydantic.FiniteFloat  # Over all tokens.

    @staticmethod
    def figures(scores: "TokenScores", windows: Windows) -> dict[str, Any]:
        """Return the fields that come from the scores of its tokens."""
        by_token = {"kl": scores.kl, "top1": scores.agrees, "loss": scores.loss}
        means = {name: values.mean(1).tolist() for name, values in by_token.items()}
        return means | {"kl_p99": float(np.quantile(scores.kl[windows.mask], 0.99))}


class Interval(NamedTuple):
    """A mean over windows with its 95% t-interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, factors: np.ndarray | float = 1.0) -> "Interval":
        """`factors` are what each window counts for. They average 1."""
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
        """Return the mean of a value for each window: over all by the weights of their domains, or over `only` one
        domain.
        """
        own = np.array([value for value, domain in zip(values, domains, strict=True) if only in (None, domain)])
        return cls.of(own, window_factors(domains, weights) if only is None else 1.0)

    def from_zero(self) -> "Interval":
        """Cut the interval at zero, for what cannot be negative, as KL."""
        return self._replace(low=max(self.low, min(self.mean, 0.0)))


@np.errstate(invalid="ignore")  # A loss may be infinite.
def perplexity(loss: Sequence[float], domains: Sequence[str], weights: Mapping[str, float], only: str | None) -> float:
    return math.exp(min(700, Interval.weighted(loss, domains, weights, only).mean))
