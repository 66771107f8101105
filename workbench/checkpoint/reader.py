"""Lazy reads of tensors and layers, whole or in runs of rows."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.decoding import decode, decode_int4, fp8_is_finite, nibbles, scale_values, torch_dtype
from workbench.checkpoint.encodings import Encoding
from workbench.checkpoint.layout import Absmax, Layer
from workbench.checkpoint.placement import LOADED, placement_of
from workbench.checkpoint.source import WeightSource
from workbench.errors import WorkbenchError
from workbench.runtime.devices import chunk_rows

_CPU = torch.device("cpu")
_VALUES_AN_ELEMENT = {"mxfp4": 2, "nvfp4": 2, "int4": 8}


class Reader:
    """Gives a source's tensors decoded from 8 or 4 bits, and refuses values that are not finite."""

    def __init__(self, source: WeightSource) -> None:
        self.source = source
        self.largest: dict[Layer, float] = {}  # Magnitudes, as far as anyone who read a layer has noted them.

    def is_bfloat16(self, layer: Layer) -> bool:
        encoding = self.source.decoded.encodings.get(layer.tensor) or Encoding("slice", layer.tensor)
        return encoding.kind == "slice" and self.source.tensors[encoding.data].dtype == "BF16"

    def plain(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor in its own dtype, or bfloat16 if it is FP8 or MXFP4. `rows` counts over all axes but the last."""
        if name.endswith(LOADED) and (placement := placement_of(self.source.layout)):
            return placement.made(name, self.plain)
        info = self.source.decoded.tensors[name]
        wanted = range(math.prod(info.shape[:-1])) if rows is None else rows
        (values,) = self._runs(name, wanted, max(1, len(wanted)), _CPU)
        return (values.view(info.shape) if rows is None else values).to(torch_dtype(info.dtype))

    def stored(self, layer: Layer, rows: range | None = None) -> Tensor:
        """A layer's matrix as `plain` gives it, in the source's orientation."""
        if layer.tensor in self.source.stacks:
            return self._from_stack(layer, rows)
        return self.plain(layer.tensor, None if layer.transposed else self._place(layer, rows))

    def weight(self, layer: Layer, device: torch.device | None = None, rows: range | None = None) -> Tensor:
        """float32 [rows, columns]."""
        (whole,) = self.runs(layer, layer.rows, device, rows)
        return whole

    def runs(
        self, layer: Layer, step: int, device: torch.device | None = None, rows: range | None = None
    ) -> Iterator[Tensor]:
        """`weight` in chunks of `step` rows, each made only when it is asked for."""
        if layer.transposed:
            rows = rows or range(layer.rows)
            yield from self.stored(layer).to(device).T[rows.start : rows.stop].float().contiguous().split(step)
        elif layer.tensor in self.source.stacks:
            yield from self._from_stack(layer, rows, exact=True).to(device).split(step)
        else:
            yield from (run.float() for run in self._runs(layer.tensor, self._place(layer, rows), step, device or _CPU))

    def _from_stack(self, layer: Layer, rows: range | None, exact: bool = False) -> Tensor:
        """An expert of a stack that is transposed or interleaved. `exact`: in float32, as FP8 is decoded."""
        stack, info = self.source.stacks[layer.tensor], self.source.decoded.tensors[layer.tensor]
        first, rows = (layer.expert or 0) * info.shape[1], rows or range(layer.rows)
        (expert,) = self._runs(layer.tensor, range(first, first + info.shape[1]), info.shape[1], _CPU)
        expert, position = expert.T if stack.transposed else expert, (layer.stack_row or 0) // layer.rows
        own = expert[position :: len(stack.projections)] if stack.interleaved else expert[layer.stack_row :]
        return own[rows.start : rows.stop].to(torch.float32 if exact else torch_dtype(info.dtype)).contiguous()

    def _place(self, layer: Layer, rows: range | None) -> range:
        """A layer's rows among those of its source tensor."""
        first, rows = 0, rows or range(layer.rows)
        if layer.stack_row is not None and layer.expert is not None:
            first = layer.expert * self.source.decoded.tensors[layer.tensor].shape[1] + layer.stack_row
        return range(first + rows.start, first + rows.stop)

    def _runs(self, name: str, rows: range, step: int, device: torch.device) -> Iterator[Tensor]:
        """Values are checked before they leave the host, so that a GPU never has to be waited for."""
        shape = self.source.decoded.tensors[name].shape
        encoding = self.source.decoded.encodings.get(name) or Encoding("slice", name)
        dtype = self.source.tensors[encoding.data].dtype
        width = math.prod(shape[-1:]) // _VALUES_AN_ELEMENT.get(encoding.kind, 1)
        batch = step * max(1, 2**22 // max(1, step * width))  # Few large reads, however small the step.
        for start in range(rows.start, max(rows.stop, rows.start + 1), batch):
            read = range(start, min(start + batch, rows.stop))
            stored = list(encoding.chunks.stored_runs(read)) if encoding.chunks else [read]
            pinned = device.type == "cuda"
            data = _joined(
                [
                    self.source.read(encoding.data, encoding.offset + x.start * width, (len(x), width), pinned)
                    for x in stored
                ]
            )
            if encoding.kind == "slice":
                require_finite(data, name)
                yield from data.to(device, non_blocking=pinned).split(step)
                continue
            if encoding.kind == "fp8" and not fp8_is_finite(data, dtype):
                raise _not_finite(name)
            data = data.view(torch.uint8).to(device, non_blocking=pinned)
            scales = _joined([self._scales(encoding, shape, x) for x in stored]).to(device, non_blocking=pinned)
            if encoding.kind == "int4":
                zeros = self._zero_points(encoding, read).to(device)[..., None] if encoding.extra else 8.0
                yield from decode_int4(data, scales[..., None], zeros).split(step)
                continue
            for chunk, own_scales in zip(data.split(step), scales.split(step), strict=True):
                yield decode(chunk, dtype, own_scales, encoding.block[1])

    def _scales(self, encoding: Encoding, shape: tuple[int, ...], rows: range) -> Tensor:
        """float32 [rows, column blocks]. Row blocks begin anew with each matrix of a stack, and may with each chunk."""
        assert encoding.scale is not None
        sizes = encoding.restart or shape[-2], shape[-1]
        tall, wide = (math.ceil(size / block) for size, block in zip(sizes, encoding.block, strict=True))
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), sizes[0])
        index = matrix * tall + row // encoding.block[0]
        first, count = int(index[0]), int(index[-1] - index[0]) + 1
        scales = scale_values(self.source.read(encoding.scale, first * wide, (count, wide)))
        if encoding.kind == "nvfp4" and encoding.extra:  # compressed-tensors stores the inverse of ModelOpt's.
            overall = self.source.read(encoding.extra, 0, (1,)).float()
            scales = scales / overall if encoding.extra.endswith("global_scale") else scales * overall
        require_finite(scales, encoding.scale)
        return scales.index_select(0, torch.from_numpy(index - first))

    def _zero_points(self, encoding: Encoding, rows: range) -> Tensor:
        """Return float32 [rows, groups]. Eight rows share a word."""
        assert encoding.extra is not None
        words = self.source.read(encoding.extra, 0, self.source.tensors[encoding.extra].shape)
        return nibbles(words.T.flatten().view(torch.uint8).view(words.shape[1], -1)).T[rows.start : rows.stop].float()


def _joined(runs: list[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def require_finite(tensor: Tensor, name: str) -> None:
    if not tensor.is_floating_point() or not tensor.numel() or tensor.element_size() == 1:
        return
    if not all(math.isfinite(extreme) for extreme in torch.aminmax(tensor)):
        raise _not_finite(name)


def _not_finite(name: str) -> WorkbenchError:
    return WorkbenchError(f"{name} holds NaN or infinite values. Get an undamaged copy of the model.")


def absmax_of(reader: Reader) -> Absmax:
    """Return a function for a layer's largest magnitude. It reads each layer once, and keeps only the number."""

    def absmax(layer: Layer) -> float:
        if layer not in reader.largest:
            runs = reader.runs(layer, chunk_rows(layer.columns, torch.device("cpu")))
            reader.largest[layer] = max(abs(float(extreme)) for run in runs for extreme in run.aminmax())
        return reader.largest[layer]

    return absmax
