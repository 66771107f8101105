"""The GPUs that are to serve a model: what its KV cache leaves of them for weights. Shapes are all that it needs."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, replace

from workbench.checkpoint.attention import cache_bytes
from workbench.checkpoint.layout import Layout
from workbench.errors import Wording, WorkbenchError
from workbench.util.console import parse_bytes, size_text

DEFAULT_CONTEXT = 8192
_LONGEST_CONTEXT = 2**40
# vLLM takes 90% of a card by default, and about this much of that goes to activations and CUDA graphs.
_RUNTIME_SHARE, _RUNTIME_BYTES = 0.9, 1_500_000_000


@dataclass(frozen=True)
class Machine:
    gpu_memory: str | int  # Of one card.
    context: int  # Tokens in the KV cache.
    cards: int = 1

    def __post_init__(self) -> None:
        parse_bytes(self.gpu_memory, "--gpu-memory")
        if type(self.context) is not int or not 0 < self.context <= _LONGEST_CONTEXT:
            raise WorkbenchError(f"The context is {self.context!r}. Give the number of tokens to keep in the KV cache.")

    @classmethod
    def of(cls, gpu_memory: str | int | None, context: int | None, cards: int) -> "Machine | None":
        if gpu_memory is None and context is not None:
            raise WorkbenchError("--context shares a card's memory between weights and cache. Give --gpu-memory too.")
        return None if gpu_memory is None else cls(gpu_memory, DEFAULT_CONTEXT if context is None else context, cards)

    @property
    def usable(self) -> int:
        """Bytes for weights and cache."""
        return self.cards * int(_RUNTIME_SHARE * parse_bytes(self.gpu_memory, "--gpu-memory") - _RUNTIME_BYTES)

    def cache(self, layout: Layout, fp8: Collection[int] = ()) -> int:
        """Bytes of the KV cache, with these blocks in FP8."""
        sizes = cache_bytes(layout, self.context, self.cards)
        return sum(sizes) - sum(sizes[block] // 2 for block in fp8)

    def weight_budget(self, layout: Layout, fp8: Collection[int] = ()) -> int:
        return self.usable - self.cache(layout, fp8)

    def too_small(self, layout: Layout, weights: int, fp8: Collection[int] = ()) -> WorkbenchError:
        """`weights` are the fewest bytes that they can take."""
        longest = bisect_left(
            range(1, self.context + 1),
            True,
            key=lambda n: replace(self, context=n).weight_budget(layout, fp8) < weights,
        )
        cache = f"A KV cache of {size_text(self.cache(layout, fp8))}{' in FP8' if fp8 else ''}"
        problem = f"{cache} and the runtime leave no room for {size_text(weights)} of weights in {self.gpu_memory}."
        if not longest:
            return WorkbenchError(
                problem + Wording(" No context fits: allow fewer {bits}, or more GPUs with {tensor_parallel}.")
            )
        return WorkbenchError(
            f"{problem} The longest context that fits is {longest} tokens. "
            + Wording("Lower {context}, or use more GPUs with {tensor_parallel}.")
        )
