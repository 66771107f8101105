"""Grids: the values that a stored weight can take, `scale * level + offset`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runtime.devices import constant
from workbench.schemes.scheme import Scheme

SCALE_TRIES = 20
RUN = 8  # Neighbouring weights whose codewords and signs are chosen together.


class Scales(NamedTuple):
    """float32, holding exactly the values that the file will hold."""

    scale: Tensor
    offset: Tensor | None = None
    # In llama.cpp's super-blocks, the two above are whole multiples of these: [rows, blocks, 1].
    block_scale: Tensor | None = None
    block_offset: Tensor | None = None

    def apply(self, levels: Tensor) -> Tensor:
        return levels * self.scale if self.offset is None else torch.addcmul(self.offset, levels, self.scale)

    def remove(self, values: Tensor) -> Tensor:
        return values / self.scale if self.offset is None else (values - self.offset).div_(self.scale)

    def each(self, change: Callable[[Tensor], Tensor]) -> "Scales":
        return Scales(change(self.scale), *(None if part is None else change(part) for part in self[1:]))

    def picked(self, best: Tensor) -> "Scales":
        """Pick for each group the try along the first axis that `best` numbers."""
        return Scales(self.scale.gather(0, best)[0], None if self.offset is None else self.offset.gather(0, best)[0])


@dataclass(frozen=True, eq=False)
class Codebook:
    words: Tensor  # [codewords, 4 or 8]: magnitudes, as levels.
    parity: bool  # Whether each run has an even number of negative weights.


@dataclass(frozen=True)
class Grid(ABC):
    """Every rounding works through these methods, so a new grid gets all of them."""

    scheme: Scheme

    @property
    def scales_by_group(self) -> bool:
        """Whether gptq takes one group after the other, and searches its scale only when its turn has come."""
        return False

    @property
    def code_bits(self) -> int:
        return self.scheme.bits

    @property
    def integers(self) -> tuple[int, int] | None:
        """The least and the greatest level, if the levels are all whole numbers between."""
        return None

    @property
    def ordered_levels(self) -> tuple[float, ...]:
        if self.integers is None:
            codes = torch.arange(2**self.scheme.bits, device="cpu").to(torch.uint8)
            return tuple(self.levels(codes).unique().tolist())
        return tuple(range(self.integers[0], self.integers[1] + 1))

    def clip_ratios(self) -> tuple[float, float]:
        """The least and most by which a search scales per group's range. The coarser the grid, the more to clip."""
        return 1 - min(0.6, 1.1 * 2 ** (-self.scheme.bits / 2)), 1.1

    def tried_ratios(self, device: torch.device) -> Tensor:
        """Factors on a group's range. Coarse grids gain from clipping; fine ones only from a lucky fit."""
        smallest, largest = self.clip_ratios()
        spread = [smallest + (largest - smallest) * i / (SCALE_TRIES - 2) for i in range(SCALE_TRIES - 1)]
        return constant((1.0, *spread), device).view(-1, 1, 1, 1, 1)

    def searched(self, groups: Tensor, importance: Tensor, kernels: "Kernels") -> Scales:
        """Scales for [layers, rows, groups, size] with little squared error under `importance`, which has one row."""
        if self.scheme.bits == 8:
            return self.fit(*extremes(groups))
        ratios, (low, high) = self.tried_ratios(groups.device), extremes(groups)
        return self.best_of(groups, self.fit(low * ratios, high * ratios), importance, kernels)

    def best_of(self, groups: Tensor, tries: Scales, importance: Tensor, kernels: "Kernels") -> Scales:
        """`tries` has one more axis in front. Each group takes the first of its best."""
        (errors,) = kernels.try_scales(groups, tries, importance, self, fitting=False)
        return tries.picked(errors.nan_to_num_(torch.inf).min(0, keepdim=True).indices)

    def nearest(self, values: Tensor, importance: Tensor) -> Tensor:
        """Round [layers, rows, groups, size]. `importance` has a say only where weights cannot be rounded alone."""
        return self.round(values)

    @abstractmethod
    def fit(self, low: Tensor, high: Tensor) -> Scales:
        """Scales for groups with these extremes."""

    @abstractmethod
    def storable(self, scale: Tensor) -> Tensor:
        """The nearest scales that the file can hold, never zero."""

    def rescaled(self, scales: Scales, factors: Tensor) -> Scales:
        """Return the nearest stored numbers under which the weights are `factors` times as large.

        There is a factor for each floating-point scale: a super-block's if there are any, and else a group's.
        """
        return Scales(self.storable(scales.scale * factors))

    @abstractmethod
    def round(self, values: Tensor) -> Tensor:
        """The nearest levels. May overwrite `values`."""

    @abstractmethod
    def codes(self, levels: Tensor) -> Tensor:
        """uint8 codes. May overwrite `levels`."""

    @abstractmethod
    def levels(self, codes: Tensor) -> Tensor:
        """The inverse of `codes`, in float32."""


class Quantized(NamedTuple):
    grid: Grid
    codes: Tensor  # uint8 [rows, columns]
    scales: Scales  # [rows, groups, 1]

    def values(self) -> Tensor:
        levels = self.grid.levels(self.codes).unflatten(-1, (self.scales.scale.shape[-2], -1))
        return self.scales.apply(levels).flatten(-2)


def joined(runs: Sequence[Quantized]) -> Quantized:
    """Runs of rows as one layer."""
    return Quantized(runs[0].grid, torch.cat([run.codes for run in runs]), joined_scales([run.scales for run in runs]))


def joined_scales(runs: Sequence[Scales], axis: int = 0) -> Scales:
    if len(runs) == 1:
        return runs[0]
    scale, *others = zip(*runs, strict=True)
    return Scales(torch.cat(scale, axis), *(None if parts[0] is None else torch.cat(parts, axis) for parts in others))


def alike(grids: Sequence[Grid]) -> Iterator[tuple[Grid, slice]]:
    """Runs of layers that share a grid. Those of one scheme differ only if each has a global scale."""
    start = 0
    for grid, run in groupby(grids):
        yield grid, slice(start, end := start + len(list(run)))
        start = end


@dataclass(frozen=True)
class SymmetricGrid(Grid):
    """Full-range integers: the element of largest magnitude lands on -2^(bits-1), so scales are signed."""

    scale_dtype: torch.dtype = torch.float16

    @property
    def half(self) -> int:
        return 1 << (self.scheme.bits - 1)

    @property
    def integers(self) -> tuple[int, int]:
        return -self.half, self.half - 1

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        return Scales(self.storable(signed_peak(low, high) / -self.half))

    def storable(self, scale: Tensor) -> Tensor:
        return away_from_zero(scale, 1e-5).to(self.scale_dtype).float()

    def round(self, values: Tensor) -> Tensor:
        return values.round_().clamp_(-self.half, self.half - 1)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.to(torch.int8).view(torch.uint8).add_(self.half)  # Six times as fast as a cast to uint8.

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float().sub_(self.half)


@dataclass(frozen=True)
class AffineGrid(Grid):
    """Unsigned integers with an offset, fitted as MLX does: the larger extreme and zero both land on levels."""

    scale_dtype: torch.dtype = torch.float16

    @property
    def top(self) -> int:
        return (1 << self.scheme.bits) - 1

    @property
    def integers(self) -> tuple[int, int]:
        return 0, self.top

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        step = ((high - low) / self.top).clamp_(min=1e-7)
        from_low = low.abs() > high.abs()
        edge, step = torch.where(from_low, low, high), torch.where(from_low, step, -step)
        steps_to_zero = (edge / step).round_()
        scale = torch.where(steps_to_zero == 0, step, edge / steps_to_zero)
        return Scales(self.storable(scale), edge.masked_fill_(steps_to_zero == 0, 0).to(self.scale_dtype).float())

    def storable(self, scale: Tensor) -> Tensor:
        return away_from_zero(scale, 1e-7).to(self.scale_dtype).float()

    def rescaled(self, scales: Scales, factors: Tensor) -> Scales:
        assert scales.offset is not None
        scale = self.storable(scales.scale * factors)
        return Scales(scale, (scales.offset * (scale / scales.scale)).to(self.scale_dtype).float())

    def round(self, values: Tensor) -> Tensor:
        return values.round_().clamp_(0, self.top)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.short().to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float()


@dataclass(frozen=True)
class ZeroPointGrid(AffineGrid):
    """Unsigned integers less a whole zero point, which is itself one of the codes."""

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = self.storable((high - low) / self.top)
        return Scales(scale, (low / scale).round_().clamp_(min=-self.top).mul_(scale))

    def storable(self, scale: Tensor) -> Tensor:
        return scale.clamp(min=1e-7).to(self.scale_dtype).float()

    def rescaled(self, scales: Scales, factors: Tensor) -> Scales:
        scale = self.storable(scales.scale * factors)
        return Scales(scale, -self.zero_points(scales) * scale)

    def zero_points(self, scales: Scales) -> Tensor:
        assert scales.offset is not None
        return (-scales.offset / scales.scale).round_()


@dataclass(frozen=True)
class TableGrid(Grid):
    """A user's levels, in ascending order and at most 1 in size, under a float16 scale."""

    table: tuple[float, ...]

    @property
    def ordered_levels(self) -> tuple[float, ...]:
        return self.table

    def clip_ratios(self) -> tuple[float, float]:
        """Levels may lie far apart at the ends, so a group can also gain from landing its absmax on an inner one."""
        return super().clip_ratios()[0], 1.3

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        """The scale is signed if the table is not symmetric, so that the largest weight lands on its longer end."""
        if self.table[0] == -self.table[-1]:
            return Scales(self.storable(torch.maximum(high, -low)))
        return Scales(self.storable(signed_peak(low, high) / max(self.table[0], self.table[-1], key=abs)))

    def storable(self, scale: Tensor) -> Tensor:
        return away_from_zero(scale, 1e-7).half().float()

    def round(self, values: Tensor) -> Tensor:
        return constant(self.table, values.device)[self._ranks(values)]

    def codes(self, levels: Tensor) -> Tensor:
        return self._ranks(levels).to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return constant(self.table, codes.device)[codes.int()]

    def _ranks(self, values: Tensor) -> Tensor:
        table = constant(self.table, values.device)
        return torch.bucketize(values.contiguous(), (table[1:] + table[:-1]) / 2, out_int32=True)


def extremes(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)


def away_from_zero(scale: Tensor, least: float) -> Tensor:
    return torch.where(scale < 0, scale.clamp(max=-least), scale.clamp(min=least))


def signed_peak(low: Tensor, high: Tensor) -> Tensor:
    """The end of larger magnitude, with its sign."""
    return torch.where(high >= -low, high, low)


class Kernels:
    """The inner loops of rounding in torch: gptq's columns, the tries of a scale search, and a codeword search."""

    name = "torch"
    panel = 64  # Columns in one call of `solve_panel`.
    cpu_chunk = 2**18  # Weights in one search. In torch they must stay in cache through all the tries.

    def solve_panel(
        self, aims: Tensor, scales: Tensor, feedback: Tensor, errors: Tensor, levels: Tensor, start: int, grid: Grid
    ) -> None:
        """gptq's columns from `start` on. All tensors are contiguous and [layers, K, ...].

        `aims` has those columns alone, and may be overwritten. `errors` has their weights, and gets their errors.
        """
        panel = slice(start, start + aims.shape[1])
        within, panel_errors = feedback[:, panel, panel], errors[:, panel]
        columns = (t.split(1, 1) for t in (aims, scales[:, panel], levels[:, panel], panel_errors))
        for j, (aim, scale, level, error) in enumerate(zip(*columns, strict=True)):
            aim = torch.baddbmm(aim, within[:, j : j + 1, :j], panel_errors[:, :j])
            level.copy_(grid.round(aim.div_(scale)))
            error.addcmul_(level, scale, value=-1)

    def try_scales(self, groups: Tensor, tries: Scales, importance: Tensor, grid: Grid, fitting: bool) -> Tensor:
        """Round [layers, rows, groups, size] under each try, and sum by `importance` [layers, 1, groups, size].

        The result is [sums, tries, layers, rows, groups, 1]. Its one sum is the squared error. For `fitting` there are
        three: of level times weight, of the level squared, and of the level.
        """
        found = []
        for number, scale in enumerate(tries.scale):
            exact = (groups if tries.offset is None else groups - tries.offset[number]) / scale
            levels = grid.round(exact.clone())
            terms = (
                [levels * groups, levels.square(), levels] if fitting else [levels.sub_(exact).mul_(scale).square_()]
            )
            found.append(torch.stack([term.mul_(importance).sum(-1, True) for term in terms]))
        return torch.stack(found, 1)

    def search_codewords(
        self, aims: Tensor, tries: Tensor, feedback: Tensor, metric: Tensor, book: Codebook
    ) -> tuple[Tensor, Tensor]:
        """Return levels for the groups `aims` [groups, size, rows], and the best of `tries` [groups, scales, rows].

        `feedback` [groups, size, size] passes the errors of earlier runs on. A run's loss is a quadratic form, given
        by its rows of `metric` [groups, size, RUN]. Codewords are chosen by its diagonal, and scales by all of it.
        """
        length, found, losses = book.words.shape[1], [], []
        for scale in tries.split(1, 1):
            levels, exact, loss = torch.zeros_like(aims), aims / scale, torch.zeros_like(scale)
            for run in (slice(start, start + RUN) for start in range(0, aims.shape[1], RUN)):
                aim = exact[:, run] + feedback[:, run, : run.start] @ (exact - levels)[:, : run.start]
                weights, signs = metric[:, run].diagonal(dim1=1, dim2=2)[..., None], 1 - 2 * (aim < 0).float()
                if book.parity:  # The weight that loses least by it takes the wrong sign.
                    cheapest = (weights * aim.abs()).argmin(1, True)
                    signs.scatter_(1, cheapest, signs.gather(1, cheapest) * signs.prod(1, True))
                pulls, weights = ((own.unflatten(1, (-1, length))) for own in (weights * aim * signs, weights))
                best = (book.words.square() @ weights - 2 * book.words @ pulls).argmin(2)
                levels[:, run] = book.words[best].mT.flatten(1, 2) * signs
                loss += ((miss := aim - levels[:, run]) * (metric[:, run] @ miss)).sum(1, True)
            found.append(levels)
            losses.append((loss * scale.square()).nan_to_num_(torch.inf))
        best = torch.cat(losses, 1).argmin(1, True)
        return torch.stack(found).gather(0, best.expand_as(aims)[None])[0], tries.gather(1, best)[:, 0]


TORCH = Kernels()


_tables: dict[tuple[tuple[float, ...], torch.device], Tensor] = {}


def level_table(grid: Grid, device: torch.device) -> Tensor:
    """[2, levels]: the grid's levels in ascending order, and for each the least value that rounds to it."""
    if (key := (grid.ordered_levels, device)) not in _tables:
        levels = torch.tensor(grid.ordered_levels, dtype=torch.float32, device="cpu")
        middles = (levels + levels.roll(1)) / 2
        least = middles.where(grid.round(middles.clone()) == levels, middles.nextafter(levels))
        least[0] = -torch.inf
        _tables[key] = torch.stack([levels, least]).to(device)
    return _tables[key]


# Codes of 1 to 8 bits as an unbroken bit stream, the first code in the lowest bits.

# Eight codes sit in an int64. Each step joins neighbouring lanes: (lane width, mask of the lower lanes).
_STEPS = ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0x00000000FFFFFFFF))


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., K] to uint8 [..., K * bits / 8]; K is a multiple of 8."""
    if bits == 8:
        return codes.contiguous()
    if bits == 4:  # The usual width has a far shorter way.
        pairs = codes.contiguous().view(torch.int16)
        return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
    words = codes.contiguous().view(torch.int64)
    for lane, mask in _STEPS:
        words = (words & mask) | (((words >> lane) & mask) << (lane // 8 * bits))
    return words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2).contiguous()


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack`. Words of any integer type are read as their bytes."""
    stream = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        pairs = stream.short()
        return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)
    padded = torch.nn.functional.pad(stream.unflatten(-1, (-1, bits)), (0, 8 - bits))
    words = padded.flatten(-2).view(torch.int64)
    for lane, _ in reversed(_STEPS):
        width = lane // 8 * bits
        mask = sum(((1 << width) - 1) << shift for shift in range(0, 64, 2 * lane))
        words = (words & mask) | (((words >> width) & mask) << lane)
    return words.view(torch.uint8)
