"""The probe's gradient at each block's output, cached so that gptq can take any block backwards by itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.checkpoint.reader import bytes_of
from workbench.runtime.cache import bulk_folder
from workbench.util.files import replacing


class BlockGradients:
    def __init__(self, analysis: str, split: str) -> None:
        self.analysis, self._folder = analysis, bulk_folder(analysis, f"gradients-{split}")

    def complete(self, blocks: int, windows: int) -> bool:
        return sum(file.stat().st_size > 0 for file in self._folder.glob("[!.]*")) == blocks * windows

    def put(self, block: int, windows: Sequence[int], gradient: Tensor) -> None:
        for window, own in zip(windows, gradient.bfloat16().contiguous().cpu(), strict=True):
            with replacing(self._folder / f"{block}-{window}") as draft:
                draft.write_bytes(bytes_of(own))

    def get(self, block: int, windows: Sequence[int], like: Tensor) -> Tensor:
        data = bytearray().join((self._folder / f"{block}-{window}").read_bytes() for window in windows)
        return torch.frombuffer(data, dtype=torch.bfloat16).view(like.shape).to(like)
