"""The memory plan, which `inspect` shows and a run follows. It needs shapes alone, and does not import torch.

When memory is short, batches shrink first. Then the probe keeps only each block's input, and runs the block again on
the way back. Last, weights are streamed: one block is on the device at a time.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from workbench.checkpoint.attention import cache_bytes
from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.runtime.hardware import Hardware
from workbench.schemes.roundings import GPTQ
from workbench.schemes.scheme import Scheme, run_elements

# The sizes of a model that memory, disk and time follow from.


class Shape(NamedTuple):
    """Layers that gptq can round together. They sort in the order in which it takes them: the widest last."""

    columns: int
    rows: int
    kind: str

    @classmethod
    def of(cls, layer: Layer) -> "Shape":
        return cls(layer.columns, layer.rows, layer.kind)

    def batch(self, elements: int) -> int:
        """How many have about this many numbers in their weights and matrices. Even, for an expert's gate and up."""
        count = elements // (self.columns * (self.rows + self.columns) + self.rows**2 * (self.kind == "linear"))
        return max(1, count - count % 2)


class Block(NamedTuple):
    shapes: tuple[tuple[Shape, int, int], ...]  # In order, with the number of layers and of those that have a G.
    active_share: float  # Of its experts, for one token.

    @property
    def weights(self) -> int:
        return sum(count * shape.rows * shape.columns for shape, count, _ in self.shapes)

    @property
    def layers(self) -> int:
        return sum(count for _, count, _ in self.shapes)

    @property
    def active(self) -> list[tuple[Shape, float]]:
        """How many layers of each shape a token goes through."""
        return [(x, count * (self.active_share if x.kind == "expert" else 1)) for x, count, _ in self.shapes]

    @property
    def numbers(self) -> float:
        """That go into and come out of its layers, for one token."""
        return sum(count * (shape.rows + shape.columns) for shape, count in self.active)


class Dimensions(NamedTuple):
    blocks: dict[Block, int]  # Each different one, and how often it occurs.
    outside: int  # Weights of the embeddings and the head.
    vocabulary: int
    hidden: int
    statistics: int  # Numbers in an analysis, but for the weights of tokens.
    scored_heads: int  # Attention heads whose scores are held whole. torch's fused attention holds none.

    @property
    def depth(self) -> int:
        return sum(self.blocks.values())

    @property
    def weights(self) -> int:
        return self.outside + sum(count * block.weights for block, count in self.blocks.items())

    @property
    def active(self) -> float:
        """The weights that one token is multiplied by."""
        in_blocks = (count * n * x.rows * x.columns for block, count in self.blocks.items() for x, n in block.active)
        return self.vocabulary * self.hidden + sum(in_blocks)

    @property
    def matrix_terms(self) -> float:
        """The operations that one token adds to the sums of H and G."""
        return 1.3 * sum(
            count * (reached * shape.columns**2 + two_sided * shape.rows**2)
            for block, count in self.blocks.items()
            for (shape, _, two_sided), (_, reached) in zip(block.shapes, block.active, strict=True)
        )


@lru_cache(maxsize=4)
def dimensions(layout: Layout) -> Dimensions:
    layers = [layer for layer in layout.layers if layer.kind not in ("tower", "extra")]
    by_block: dict[int | None, list[Layer]] = defaultdict(list)
    for layer in layers:
        by_block[layer.block].append(layer)
    outside = by_block.pop(None, [])

    def block(own: list[Layer]) -> Block:
        two_sided = Counter(Shape.of(x) for x in own if GPTQ.needs_output_hessian(x, Scheme(4, 32), sys.maxsize))
        counts = sorted(Counter(map(Shape.of, own)).items())
        return Block(tuple((shape, count, two_sided[shape]) for shape, count in counts), layout.active_share)

    with_sinks = any(tensor.name.endswith(".sinks") for tensor in layout.others)
    return Dimensions(
        Counter(map(block, by_block.values())),
        sum(layer.weights for layer in outside),
        max((layer.rows for layer in outside), default=1),
        layout.count("hidden_size", "n_embd", default=min((layer.columns for layer in outside), default=1)),
        sum(layer.rows + 10 * layer.columns for layer in layers),  # The columns of each fold.
        layout.count("num_attention_heads") * with_sinks,
    )


def cached_numbers(layout: Layout, length: int) -> int:
    """Keys and values of one sequence."""
    with suppress(WorkbenchError):  # No attention, so no cache that grows.
        return sum(cache_bytes(layout, length)) // 2
    return 0


# How much text a job takes unasked, and how much it may keep on disk.

FEWEST_SAMPLES, USUAL_LENGTH = 32, 256
_GRADIENTS_OF_ANY_MODEL, _STATES_OF_ANY_MODEL = 4_000_000_000, 40_000_000_000
_PASSES, _USUAL_CORES = 6, 8  # Writing the text, the probe and gptq's matrices cost about this many forward passes.


class _TextBudget(NamedTuple):
    fewest: int  # Tokens, unless they take too long.
    per_input: int  # Tokens for each input of the widest layer.
    seconds: int  # Modelled, of the work that grows with the text.


_TEXT_BUDGETS = {
    "cpu": _TextBudget(FEWEST_SAMPLES * USUAL_LENGTH, 4, 1800),
    "gpu": _TextBudget(32_768, 16, 900),
    "large": _TextBudget(131_072, 16, 900),
}


def default_samples(layout: Layout, hardware: Hardware, seq_len: int) -> int:
    """Return a power of two of sequences that gives each layer several tokens for each of its inputs, if time allows.

    An expert sees only its share of the tokens. The amount goes by the kind of device and not by its load or number of
    threads, so that a rerun takes the same.
    """
    sizes, length = dimensions(layout), max(seq_len, USUAL_LENGTH)
    shapes = [(x, block.active_share if x.kind == "expert" else 1) for block in sizes.blocks for x, *_ in block.shapes]
    widest = max((shape.columns / share for shape, share in shapes), default=0)
    budget = _TEXT_BUDGETS["large" if hardware.large else "gpu" if hardware.gpu else "cpu"]
    tokens = max(budget.fewest, 2 ** math.floor(math.log2(max(1, budget.per_input * widest))))
    speeds = hardware._replace(threads=_USUAL_CORES).speeds
    a_token = _PASSES * 2 * sizes.active / (speeds.bfloat16 if hardware.gpu else speeds.float32)
    a_token += sizes.matrix_terms / speeds.float32
    # The probe may have to keep each block's input for every token, on disk if need be.
    most = min(
        budget.seconds / a_token, max(_STATES_OF_ANY_MODEL, 2 * sizes.weights) / max(1, gradient_bytes(layout, 1))
    )
    while tokens > most:
        tokens //= 2
    return max(FEWEST_SAMPLES, tokens // length)


def require_counts(layout: Layout, samples: int, seq_len: int, seed: int) -> None:
    if samples < 2 or seq_len < 8 or seed < 0:
        raise WorkbenchError("Use at least 2 samples, a --seq-len of at least 8, and a seed of 0 or more.")
    longest = layout.setting("max_position_embeddings") or layout.setting("n_positions")
    if isinstance(longest, int) and seq_len > longest:
        raise WorkbenchError(f"{layout.name} reads at most {longest} tokens at once. Lower --seq-len.")


def gradient_bytes(layout: Layout, tokens: int) -> int:
    sizes = dimensions(layout)
    return 2 * tokens * sizes.hidden * sizes.depth


def gradient_share(layout: Layout, tokens: int) -> float:
    """Return the share of tokens whose gradients are kept: no more bytes than the 16-bit model has, or than 4 GB.

    It goes by the model alone, so that a replay rounds alike on any machine.
    """
    allowed = max(_GRADIENTS_OF_ANY_MODEL, 2 * dimensions(layout).weights)
    return min(1.0, allowed / max(1, gradient_bytes(layout, tokens)))


def rounded_bytes(layer: Layer, scheme: Scheme) -> int:
    """Return a rounded layer's bytes in the cache, where scales and offsets are float32."""
    if not scheme.quantized:
        return 0
    groups = layer.weights // max(16, scheme.group(layer.columns))
    return layer.weights * (scheme.bits + scheme.has_codebook) // 8 + groups * (4 if scheme.sym else 8)


def rounded_allowance(layout: Layout, cache_limit: float) -> float:
    """Bytes of rounded layers that one search may add to the cache: its limit, or twice the 16-bit model."""
    return max(cache_limit, 4 * dimensions(layout).weights)


_LIBRARIES = 560_000_000  # torch, transformers and a tokenizer.
_LATER_LIBRARIES = 290_000_000  # Numba, Optuna, SciPy and gaps in the heap, once anything has been rounded.
_WORKSPACES = 400_000_000  # Of cuBLAS and cuSOLVER.
_GAPS = 1.08  # What an allocator holds for each byte in use.
_SAVED = 1.25  # Numbers that a backward pass keeps, for each that goes into or comes out of a layer.
_FEWEST_ROWS = 8


class Peaks(NamedTuple):
    """Bytes on the device at each stage. On a CPU that is the whole process."""

    sampling: int
    analysis: int
    rounding: int
    measuring: int


class MemoryPlan(NamedTuple):
    batch_tokens: int  # That go through a block at once. Never less than a sequence.
    probe_tokens: int  # The same for the probe's pass through the whole model and back.
    logits: int  # Numbers that the head gives at once.
    solve_elements: int  # Numbers in the weights and matrices of one batch of gptq.
    sampled_rows: int  # Sequences that the model writes at once.
    recomputes: bool = False
    streamed: bool = False

    @property
    def mode(self) -> str:
        return "streamed" if self.streamed else "resident, with blocks run again" if self.recomputes else "resident"

    def smaller(self, seq_len: int) -> "MemoryPlan | None":
        """The next plan to try when this one has run out of memory."""
        if max(self.batch_tokens, self.probe_tokens) > seq_len:
            return self._halved(seq_len)
        if not self.recomputes:
            return self._halved(seq_len)._replace(recomputes=True)
        return None if self.streamed else self._halved(seq_len)._replace(streamed=True)

    def _halved(self, seq_len: int) -> "MemoryPlan":
        return self._replace(
            batch_tokens=max(seq_len, self.batch_tokens // 2),
            probe_tokens=max(seq_len, self.probe_tokens // 2),
            logits=self.logits // 2,
            solve_elements=self.solve_elements // 2,
            sampled_rows=max(1, self.sampled_rows // 2),
        )

    def logit_tokens(self, vocabulary: int) -> int:
        """Whole runs of the probe's."""
        return max(1, self.logits // vocabulary // 32) * 32


def largest_plan(hardware: Hardware) -> MemoryPlan:
    """Enough to fill a GPU's matrix units, and little enough to stay near a CPU's caches."""
    return MemoryPlan(4096, 4096, 2**26, 2**28, 512) if hardware.gpu else MemoryPlan(512, 512, 2**24, 2**25, 64)


class Planner:
    """This plans memory for sequences of one length on one device."""

    def __init__(self, layout: Layout, hardware: Hardware, seq_len: int) -> None:
        self.hardware, self.seq_len = hardware, seq_len
        self._sizes: Dimensions = dimensions(layout)
        self._bytes, self._a_row = hardware.number_bytes, cached_numbers(layout, seq_len)

    def plan(self) -> MemoryPlan:
        """The roomiest that fits, or else the smallest."""
        free = self.hardware.free
        for streamed in (False, True):
            for plan in self._ladder(largest_plan(self.hardware)._replace(recomputes=True, streamed=streamed)):
                if max(self._analysis(plan), self._measuring(plan)) <= free:
                    break
            else:
                continue
            break
        # Rounding takes a block at a time under any plan, so it has no say in the mode.
        plan = next((own for own in self._ladder(plan) if self._rounding(own) <= free), plan)
        if plan.streamed:
            return plan
        for own in self._ladder(plan._replace(recomputes=False)):
            if self._analysis(own) <= free:
                plan = plan._replace(recomputes=False, probe_tokens=own.probe_tokens, logits=own.logits)
                break
        rows = range(largest_plan(self.hardware).sampled_rows, _FEWEST_ROWS, -1)
        fitting = (n for n in rows if self._sampling(plan._replace(sampled_rows=n)) <= free)
        return plan._replace(sampled_rows=next(fitting, min(_FEWEST_ROWS, plan.sampled_rows)))

    def peaks(self, plan: MemoryPlan) -> Peaks:
        """Return the peaks without the hidden states, which take whatever room is left."""
        sampling = 0 if plan.streamed else self._sampling(plan)
        return Peaks(sampling, self._analysis(plan), self._rounding(plan), self._measuring(plan))

    def room(self, plan: MemoryPlan) -> int:
        """Return the room for hidden states on the device. Past it they go to the host's memory, and then to disk."""
        return max(0, self.hardware.free - max(self.peaks(plan)[1:])) // 2

    def hidden_bytes(self, sequences: int) -> int:
        return sequences * self.seq_len * self._sizes.hidden * self._bytes

    def stored(self, plan: MemoryPlan, sequences: int) -> int:
        """Bytes of hidden states that the probe of these sequences keeps."""
        return self.hidden_bytes(sequences) * (self._sizes.depth + 1) * plan.recomputes

    def spilled(self, plan: MemoryPlan, sequences: int) -> int:
        """Those of them that go to disk."""
        return max(0, self.stored(plan, sequences) - self.room(plan) - self.hardware.host_free // 2)

    def _ladder(self, plan: MemoryPlan) -> Iterator[MemoryPlan]:
        for _ in range(5):
            yield plan
            plan = plan._halved(self.seq_len)

    def _tokens(self, allowed: int) -> int:
        return max(1, allowed // self.seq_len) * self.seq_len

    def _total(self, needed: float, streamed: bool, compiled: bool = False) -> int:
        sizes = self._sizes
        weights = sizes.outside + max((x.weights for x in sizes.blocks), default=0) if streamed else sizes.weights
        fixed = _WORKSPACES if self.hardware.gpu else _LIBRARIES + _LATER_LIBRARIES * compiled + 12 * sizes.statistics
        return int(fixed + weights * self._bytes + _GAPS * needed)

    def _kept(self, block: Block, tokens: int) -> float:
        """Return the bytes that are kept by one block for its backward pass."""
        return tokens * self._bytes * (_SAVED * block.numbers + 3 * self._sizes.scored_heads * self.seq_len)

    def _passing(self, tokens: int) -> float:
        """Return the bytes that are taken by the widest layer and its gradient, with their float32 copies, and by the
        attention mask.
        """
        widest = max((x.rows + x.columns for block in self._sizes.blocks for x, _ in block.active), default=0)
        return 4 * tokens * (3 * widest + self.seq_len / 2)

    def _logits(self, plan: MemoryPlan, tokens: int) -> int:
        """Return the bytes of one copy in float32."""
        vocabulary = self._sizes.vocabulary
        return 4 * vocabulary * min(tokens, plan.logit_tokens(vocabulary))

    def _loading(self) -> int:
        """The head is read in float32, before any block."""
        return 0 if self._bytes == 4 else 6 * self._sizes.vocabulary * self._sizes.hidden

    def _sampling(self, plan: MemoryPlan) -> int:
        return self._total(plan.sampled_rows * (self._a_row * self._bytes + 16 * self._sizes.vocabulary), False)

    def _analysis(self, plan: MemoryPlan) -> int:
        sizes, tokens = self._sizes, self._tokens(plan.batch_tokens if plan.recomputes else plan.probe_tokens)
        kept = [self._kept(block, tokens) for block, count in sizes.blocks.items() for _ in range(count)]
        logits, passing = 4 * self._logits(plan, tokens), self._passing(tokens)
        if plan.recomputes:
            needed = max(logits, max(kept, default=0) + passing, self._loading() * plan.streamed)
        else:
            needed = sum(kept) + max(logits, passing)
        scoring = 16 * min(sizes.vocabulary * sizes.hidden, 2**26 if self.hardware.gpu else 2**22)
        return self._total(max(needed, scoring), plan.streamed)

    def _rounding(self, plan: MemoryPlan) -> int:
        tokens, needs = self._tokens(plan.batch_tokens), [0.0]
        for block in self._sizes.blocks:
            # Those of experts are made as they are needed.
            matrices = [4 * (n * x.columns**2 * (x.kind != "expert") + g * x.rows**2) for x, n, g in block.shapes]
            needs.append(sum(matrices) + self._kept(block, tokens) + self._passing(tokens))
            for place, (shape, count, two_sided) in enumerate(block.shapes):
                columns, rows, weights = shape.columns**2, shape.rows**2 * bool(two_sided), shape.rows * shape.columns
                solving = columns + rows + 2.5 * weights + 6 * min(weights, run_elements(self.hardware.gpu))
                work = max(2 * columns + weights, columns + 3 * rows + weights, solving)
                batch = min(count, shape.batch(plan.solve_elements))
                stacked = 2 * columns * (shape.kind == "expert") + (columns + rows + weights) * (batch > 1)
                needs.append(sum(matrices[place:]) + 4 * batch * (work + stacked))
        return self._total(max(needs), True, compiled=True)

    def _measuring(self, plan: MemoryPlan) -> int:
        sizes, tokens = self._sizes, self._tokens(plan.batch_tokens)
        head = sizes.vocabulary * sizes.hidden  # The source's is kept beside a checkpoint's.
        layer = max((x.rows * x.columns for block in sizes.blocks for x, _ in block.active), default=0)
        needed = max(3 * self._logits(plan, tokens), self._passing(tokens), 9 * layer, 2 * head)
        return self._total(head * self._bytes + needed, plan.streamed, compiled=True)
