"""The probe's gradient at each block's output, cached so that gptq can take any block backwards by itself."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from workbench.runtime.cache import Cache
from workbench.util.files import replacing


class BlockGradients:
    def __init__(self, cache: Cache, analysis: str, split: str) -> None:
        self.analysis, self._folder = analysis, cache.evictable_folder(analysis, f"gradients-{split}")

    def complete(self, blocks: int, windows: int) -> bool:
        return sum(file.stat().st_size > 0 for file in self._folder.glob("*.safetensors")) == blocks * windows

    def put(self, block: int, windows: Sequence[int], gradient: Tensor) -> None:
        for window, own in zip(windows, gradient.bfloat16().contiguous().cpu(), strict=True):
            with replacing(self._path(block, window)) as draft:
                draft.write_bytes(save({"gradient": own}))

    def get(self, block: int, windows: Sequence[int], like: Tensor) -> Tensor:
        return torch.stack([load(self._path(block, window).read_bytes())["gradient"] for window in windows]).to(like)

    def _path(self, block: int, window: int) -> Path:
        return self._folder / f"{block}-{window}.safetensors"
