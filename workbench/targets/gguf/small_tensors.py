"""Whether the tensors of a GGUF file that no layer fills, such as norms and biases, have the source's values.

The order within a tensor is not looked at, since the converter moves biases as it moves their layers' rows.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

from workbench.checkpoint.buffers import torch_dtype
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import is_run
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.recognise import is_tower
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.header import GgufTensor
from workbench.targets.gguf.names import block_of, package_name
from workbench.targets.gguf.types import FLOATS
from workbench.util.runs import runs_of

_LARGEST_SORTED = 2**22
# The converter adds 1 to the norms of these architectures.
_CENTRED_NORMS = ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe", "nemotron", "step35", "minimax-m3")

Content = str | Layer  # The name of a source tensor, or a layer that was found in no matrix.


def small_differences(
    rest: Sequence[GgufTensor], files: GgufFiles, unplaced: Sequence[Layer], reader: Reader, layout: Layout
) -> Iterator[str]:
    """Clauses about the file. `rest` are its tensors that no layer fills."""
    theirs: dict[int | None, list[GgufTensor]] = {}
    for tensor in rest:
        theirs.setdefault(block_of(tensor.name, layout.blocks), []).append(tensor)
    ours: dict[int | None, list[Content]] = {}
    contents: list[Content] = [*(tensor.name for tensor in layout.others if not is_tower(tensor.name)), *unplaced]
    for content in contents:
        name = content.name if isinstance(content, Layer) else layout.full_name(content)
        number = name.removeprefix(f"{layout.prefix}.").partition(".")[0]
        block = layout.blocks if layout.is_extra(name) else int(number) if number.isdecimal() else None
        ours.setdefault(block, []).append(content)
    comparison = _Comparison(files, reader, layout)
    for block in {**theirs, **ours}:
        yield from comparison.differences(theirs.get(block, []), ours.get(block, []))


class _Comparison:
    def __init__(self, files: GgufFiles, reader: Reader, layout: Layout) -> None:
        self._files, self._reader, self._layout = files, reader, layout

    def differences(self, tensors: Sequence[GgufTensor], ours: Sequence[Content]) -> Iterator[str]:
        """Within one block."""
        sizes = {own: math.prod(self._shape(own)) for own in ours}
        names = {own: self._name(own) for own in ours}
        unused, left = dict(sizes), []
        for tensor in tensors:
            alike = [own for own in ours if sizes[own] == math.prod(tensor.shape)]
            named = [own for own in alike if names[own] == tensor.name]
            if source := next((own for own in named or alike if self._is_from(tensor, own)), None):
                unused.pop(source, None)
            elif named or math.prod(tensor.shape) > _LARGEST_SORTED:
                yield f"its {tensor.name} has values that the model does not"
            else:
                left.append(tensor)
        # Biases are stacked and split as their weights are, so what is left must be whole tensors of ours.
        values = Counter(value for tensor in left for value in self._files.values(tensor.name).flatten().tolist())
        for own in sorted(unused, key=lambda own: -sizes[own]):
            if sizes[own] <= values.total() and (its := Counter(self._read(own).flatten().tolist())) <= values:
                values -= its
            elif names[own] and names[own] not in self._files.listed and is_run(self._layout, own):
                yield f"it has no {names[own]}"
        if values:
            yield f"its {left[0].name} has values that the model does not"

    def _name(self, own: Content) -> str | None:
        name = f"{own.name}.weight" if isinstance(own, Layer) else own
        return package_name(name, self._layout, self._files.architecture)

    def _shape(self, own: Content) -> tuple[int, ...]:
        return (own.rows, own.columns) if isinstance(own, Layer) else self._reader.source.decoded.tensors[own].shape

    def _read(self, own: Content, rows: range | None = None) -> Tensor:
        return self._reader.weight(own, None, rows) if isinstance(own, Layer) else self._reader.plain(own, rows).float()

    def _is_from(self, tensor: GgufTensor, own: Content) -> bool:
        files, dtype = self._files, torch_dtype(FLOATS.get(tensor.type, "F32"))
        if math.prod(tensor.shape) > _LARGEST_SORTED:  # A table of tokens, which keeps its order.
            step = max(1, _LARGEST_SORTED // tensor.shape[-1])
            runs = runs_of(tensor.rows, step)
            same = (self._read(own, run).to(dtype).float().equal(files.values(tensor.name, run)) for run in runs)
            return self._shape(own)[-1] == tensor.shape[-1] and all(same)
        values, theirs = self._read(own).flatten(), files.values(tensor.name).flatten().sort().values
        forms = [values, *([values + 1] if files.architecture in _CENTRED_NORMS and "norm" in tensor.name else [])]
        forms += [-values.exp()] if "ssm_a" in tensor.name else []
        return any(form.to(dtype).float().sort().values.allclose(theirs, 1e-6, 0) for form in forms)
