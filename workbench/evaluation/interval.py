"""Means over windows of text, with their uncertainty."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.text.windows import window_factors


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
        """Of a value for each window: over all by the weights of their domains, or over `only` one domain."""
        own = np.array([value for value, domain in zip(values, domains, strict=True) if only in (None, domain)])
        return cls.of(own, window_factors(domains, weights) if only is None else 1.0)

    def from_zero(self) -> "Interval":
        """For what cannot be negative, as KL."""
        return self._replace(low=max(self.low, min(self.mean, 0.0)))


@np.errstate(invalid="ignore")  # A loss may be infinite.
def perplexity(loss: Sequence[float], domains: Sequence[str], weights: Mapping[str, float], only: str | None) -> float:
    return math.exp(min(700, Interval.weighted(loss, domains, weights, only).mean))
