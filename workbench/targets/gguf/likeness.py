"""Whether values in a GGUF file are a model's: the very same in a 16-bit file, and near them in a quantized one."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
import xxhash
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from workbench.checkpoint.buffers import bytes_of, torch_dtype
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.recognise import is_tower
from workbench.schemes.scheme import FULL
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.header import GgufTensor
from workbench.targets.gguf.names import block_of
from workbench.targets.gguf.types import FLOATS, scheme_of

_FAR_SHARE = 0.01  # Of a quantized tensor's rows, which error feedback may have moved far.
_SKETCH_COLUMNS = 1024
_MOST_PAIRS = 2**28
_LARGEST_SORTED = 2**22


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
        places = torch.full((len(ours),), -1)
        if self._exact:
            by_content: dict[int, list[int]] = {}
            for place in reversed(range(len(theirs))):
                by_content.setdefault(_hash(theirs[place]), []).append(place)
            rows = self._as_stored(ours, tensor)
            return torch.tensor([(by_content.get(_hash(row)) or [-1]).pop() for row in rows])
        if len(ours) * len(theirs) > _MOST_PAIRS or not theirs.isfinite().all():
            return places
        step = -(-ours.shape[1] // _SKETCH_COLUMNS)
        distances = torch.cdist(ours[:, ::step], theirs[:, ::step]).square_().nan_to_num_()
        own, other = map(torch.from_numpy, linear_sum_assignment(distances.numpy()))
        near = self._are_near(ours[own], theirs[other], tensor)
        near = near if (~near).sum() > _FAR_SHARE * len(near) else torch.ones_like(near)
        return places.index_put_((own[near],), other[near])

    def _as_stored(self, ours: Tensor, tensor: GgufTensor) -> Tensor:
        return ours.to(torch_dtype(FLOATS.get(tensor.type, "F32"))).float()

    def _are_near(self, ours: Tensor, theirs: Tensor, tensor: GgufTensor) -> Tensor:
        if self._exact:
            return (self._as_stored(ours, tensor) == theirs).all(1)
        # Relative squared errors are a few times 4^-bits, and about 2 between different rows.
        limit = min(0.7, max(100 * 4.0 ** -(scheme_of(tensor.type) or FULL).bits, 1e-4))
        sizes = ours.square().sum(1)
        return (ours - theirs).square_().sum(1) <= limit * (sizes + sizes.mean()) / 2


def unexplained(
    rest: Sequence[GgufTensor], files: GgufFiles, unplaced: Sequence[Layer], reader: Reader, layout: Layout
) -> str | None:
    """The first of `rest`, the tensors that no layer fills, whose values the source does not have in that block.

    Their order is not looked at. The converter adds 1 to some norms, and stores minus the exponential of some decays.
    """
    theirs: dict[int | None, list[GgufTensor]] = {}
    for tensor in rest:
        theirs.setdefault(block_of(tensor.name, layout.blocks), []).append(tensor)
    ours: dict[int | None, list[str | Layer]] = {}
    contents: list[str | Layer] = [*(t.name for t in layout.others if not is_tower(t.name)), *unplaced]
    for content in contents:
        name = content.name if isinstance(content, Layer) else layout.full_name(content)
        number = name.removeprefix(f"{layout.prefix}.").partition(".")[0]
        stage = layout.blocks if layout.is_extra(name) else int(number) if number.isdecimal() else None
        ours.setdefault(stage, []).append(content)
    found = (_first_unexplained(tensors, files, ours.get(stage, []), reader) for stage, tensors in theirs.items())
    return next(filter(None, found), None)


def _first_unexplained(
    tensors: Sequence[GgufTensor], files: GgufFiles, ours: Sequence[str | Layer], reader: Reader
) -> str | None:
    shapes = reader.source.decoded.tensors
    sizes = {own: own.weights if isinstance(own, Layer) else math.prod(shapes[own].shape) for own in ours}

    def read(own: str | Layer, rows: range | None = None) -> Tensor:
        return reader.weight(own, None, rows) if isinstance(own, Layer) else reader.plain(own, rows).float()

    def is_from(tensor: GgufTensor, own: str | Layer) -> bool:
        dtype, step = torch_dtype(FLOATS.get(tensor.type, "F32")), max(1, _LARGEST_SORTED // tensor.shape[-1])
        if sizes[own] > _LARGEST_SORTED:  # A table of tokens, which keeps its order.
            runs = (range(start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step))
            width = own.columns if isinstance(own, Layer) else shapes[own].shape[-1]
            same = (read(own, run).to(dtype).float().equal(files.values(tensor.name, run)) for run in runs)
            return width == tensor.shape[-1] and all(same)
        values, theirs = read(own).flatten(), files.values(tensor.name).flatten().sort().values
        forms = (form.to(dtype).float().sort().values for form in (values, values + 1, -values.exp()))
        return any(form.allclose(theirs, 1e-6, 0) for form in forms)

    unused, left = dict(sizes), []
    for tensor in tensors:
        alike = (own for own, size in sizes.items() if size == math.prod(tensor.shape))
        if (source := next((own for own in alike if is_from(tensor, own)), None)) is None:
            left.append(tensor)
        else:
            unused.pop(source, None)
    if sum(math.prod(tensor.shape) for tensor in left) > _LARGEST_SORTED:
        return left[0].name
    # Biases are stacked and split as their weights are, so what is left must be whole tensors of ours.
    missing = Counter(value for tensor in left for value in files.values(tensor.name).flatten().tolist())
    for own in sorted(unused, key=lambda own: -sizes[own]):
        if sizes[own] <= missing.total() and (values := Counter(read(own).flatten().tolist())) <= missing:
            missing -= values
    return left[0].name if missing else None


def _hash(row: Tensor) -> int:
    return xxhash.xxh3_128_intdigest(bytes_of((row + 0.0).contiguous()))  # The sum turns -0 into 0.
