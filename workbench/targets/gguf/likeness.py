"""Whether values in a GGUF file are a model's: the very same in a 16-bit file, and near them in a quantized one."""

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
_LARGEST_SORTED = 2**24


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
    for content in (*(t.name for t in layout.others if not is_tower(t.name)), *unplaced):
        name = content.name if isinstance(content, Layer) else layout.full_name(content)
        number = name.removeprefix(f"{layout.prefix}.").partition(".")[0]
        stage = layout.blocks if layout.is_extra(name) else int(number) if number.isdecimal() else None
        ours.setdefault(stage, []).append(content)
    for stage, tensors in theirs.items():
        # A predictor may borrow the model's own embedding and head.
        borrowed = [x for x in layout.layers if x.kind in ("embedding", "head")] if stage == layout.blocks else []
        candidates = [*ours.get(stage, ()), *(borrowed if any(".nextn." in t.name for t in tensors) else ())]
        values = [reader.weight(x) if isinstance(x, Layer) else reader.plain(x).float() for x in candidates]
        if odd := _first_unexplained(tensors, files, values):
            return odd
    return None


def _first_unexplained(tensors: Sequence[GgufTensor], files: GgufFiles, ours: Sequence[Tensor]) -> str | None:
    used, left = set[int](), []
    for tensor in tensors:
        theirs, dtype = _sorted(files.values(tensor.name)), torch_dtype(FLOATS.get(tensor.type, "F32"))
        alike = ((number, own) for number, own in enumerate(ours) if own.numel() == len(theirs))
        forms = ((number, form) for number, own in alike for form in (own, own + 1, -own.exp()))
        found = (number for number, form in forms if _sorted(form.to(dtype).float()).allclose(theirs, 1e-6, 0))
        if (number := next(found, None)) is None:
            left.append(tensor)
        else:
            used.add(number)
    if not left:
        return None
    # Biases are stacked and split as their weights are.
    pooled = torch.cat([torch.zeros(0), *(own.flatten() for number, own in enumerate(ours) if number not in used)])
    missing = Counter(torch.cat([files.values(tensor.name).flatten() for tensor in left])[:_LARGEST_SORTED].tolist())
    return left[0].name if len(pooled) > _LARGEST_SORTED or missing - Counter(pooled.tolist()) else None


def _sorted(values: Tensor) -> Tensor:
    """Large tables keep their order, and would take long to sort."""
    return values.flatten() if values.numel() > _LARGEST_SORTED else values.flatten().sort().values


def _hash(row: Tensor) -> int:
    return xxhash.xxh3_128_intdigest(bytes_of((row + 0.0).contiguous()))  # The sum turns -0 into 0.
