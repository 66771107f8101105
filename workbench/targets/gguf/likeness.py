"""Whether values in a GGUF file are a model's: the very same in a 16-bit file, and near them in a quantized one."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
import xxhash
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from workbench.checkpoint.buffers import torch_dtype
from workbench.schemes.scheme import FULL
from workbench.targets.gguf.header import GgufTensor
from workbench.targets.gguf.types import FLOATS, scheme_of

_FAR_SHARE = 0.01  # Of a quantized tensor's rows, which error feedback may have moved far.
_SKETCH_COLUMNS = 1024
_MOST_PAIRS = 2**24  # Of rows, whose distances are held at once.


class Likeness:
    def __init__(self, exact: bool) -> None:
        self._exact = exact

    def holds(self, runs: Iterable[tuple[Tensor, Tensor]], rows: int, tensor: GgufTensor) -> bool:
        """`runs` has our rows beside the file's, `rows` in all."""
        far = 0
        for ours, theirs in runs:
            far += int((~self._are_near(ours, theirs, tensor)).sum())
            if far > (0 if self._exact else _FAR_SHARE * rows):
                return False
        return True

    def paired(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> Tensor:
        """For each of our rows its place among theirs, each taken once, or -1."""
        if self._exact:
            by_content: dict[int, deque[int]] = {}
            for place, content in enumerate(_hashes(theirs)):
                by_content.setdefault(content, deque()).append(place)
            found = (by_content.get(content) for content in _hashes(self._as_stored(ours, tensor)))
            return torch.tensor([places.popleft() if places else -1 for places in found], device="cpu")
        step = -(-ours.shape[1] // _SKETCH_COLUMNS)
        one, other = ours[:, ::step].contiguous(), theirs[:, ::step].nan_to_num(0, 0, 0).contiguous()
        places = _nearest(one, other)
        places[_nearest(other, one)[places] != torch.arange(len(one), device="cpu")] = -1
        # Rows that are much alike, such as those of zeros, all have the same nearest.
        own, free = (
            (places < 0).nonzero()[:, 0],
            (~torch.isin(torch.arange(len(other), device="cpu"), places)).nonzero()[:, 0],
        )
        if 0 < len(own) * len(free) <= _MOST_PAIRS:
            rows, columns = linear_sum_assignment(torch.cdist(one[own], other[free]).square_().nan_to_num_().numpy())
            places[own[rows]] = free[columns]
        own = (places >= 0).nonzero()[:, 0]
        far = own[~self._are_near(ours[own], theirs[places[own]], tensor)]
        return places.index_fill_(0, far, -1) if len(far) > _FAR_SHARE * len(own) else places

    def _as_stored(self, ours: Tensor, tensor: GgufTensor) -> Tensor:
        return ours.to(torch_dtype(FLOATS.get(tensor.type, "F32"))).float()

    def _are_near(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> Tensor:
        if self._exact:
            return (self._as_stored(ours, tensor) == theirs).all(1)
        # Relative squared errors are a few times 4^-bits, and about 2 between different rows.
        limit = min(0.7, max(100 * 4.0 ** -(scheme_of(tensor.type) or FULL).bits, 1e-4))
        sizes = ours.square().sum(1)
        return (ours - theirs).square_().sum(1) <= limit * (sizes + sizes.mean()) / 2


def _hashes(rows: Tensor) -> Iterator[int]:
    return map(xxhash.xxh3_128_intdigest, (rows + 0.0).contiguous().numpy())  # The sum turns -0 into 0.


def _nearest(rows: Tensor, among: Tensor) -> Tensor:
    return torch.cat([torch.cdist(run, among).argmin(1) for run in rows.split(max(1, _MOST_PAIRS // len(among)))])
