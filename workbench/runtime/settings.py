"""The runtime settings as one value. Importing this does not import torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import Wording, WorkbenchError
from workbench.runtime.cache import Cache
from workbench.runtime.distributed import ALONE, Ranks
from workbench.runtime.hardware import Hardware, may_have_gpu
from workbench.runtime.stages import StageMeter
from workbench.util.console import parse_bytes, progress_bar
from workbench.util.files import PathLike, as_path

if TYPE_CHECKING:
    import torch

SPLIT_BYTES = 200 * 10**9  # The Hub advises against larger files.


@dataclass(frozen=True)
class Runtime:
    """Made once, at the top of each public function. Nothing below reads our environment variables."""

    device_name: str
    dtype_name: str  # Empty: the fastest that the device has.
    max_memory: int | None  # Bytes. None: what is free.
    trust_remote_code: bool
    cache: Cache
    shows_progress: bool
    llama_cpp: Path | None = None  # A checkout whose converter and programs may be run.
    split_bytes: int = SPLIT_BYTES  # A larger GGUF file is written in parts.
    ranks: Ranks = ALONE
    meter: StageMeter = field(default_factory=StageMeter, repr=False, compare=False)

    @classmethod
    def of(
        cls,
        device: object = "auto",
        max_memory: str | int | None = None,
        trust_remote_code: bool = False,
        llama_cpp: PathLike | None = None,
        split_size: str | int | None = None,
    ) -> Runtime:
        """Make the settings from the public options and the environment."""
        return cls(
            str(device),
            os.environ.get("WORKBENCH_DTYPE", ""),
            None if max_memory is None else parse_bytes(max_memory, "--max-memory"),
            trust_remote_code,
            Cache.from_environment(),
            os.environ.get("WORKBENCH_PROGRESS") != "0",
            None if llama_cpp is None else _checkout(llama_cpp),
            SPLIT_BYTES if split_size is None else parse_bytes(split_size, "--split-size"),
        )

    @cached_property
    def device(self) -> torch.device:
        from workbench.runtime.devices import choose_device

        return choose_device(self.device_name, self.ranks)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The precision of the model's passes. Sums are always float32."""
        from workbench.runtime.devices import compute_dtype

        return compute_dtype(self.device, self.dtype_name)

    def require_device(self) -> None:
        """Refuse a device or a precision that is not available, before long work."""
        _ = self.dtype

    def hardware(self) -> Hardware:
        """Describe the device with the memory that is free now."""
        from workbench.runtime.devices import hardware_of

        return hardware_of(self.device, self.dtype, self.max_memory, self.ranks)

    def planned_hardware(self) -> Hardware:
        """Describe the device for a forecast alone, which may be for a GPU elsewhere and should not wait for torch's
        import.
        """
        kind = self.device_name.lower()
        if kind == "cpu" or (kind == "auto" and not may_have_gpu()) or (kind == "cuda" and self.max_memory):
            return Hardware.assumed(kind == "cuda", self.max_memory)
        return self.hardware()

    def say(self, text: str) -> None:
        """How a stage came out, where progress is shown."""
        if self.shows_progress and self.ranks.first:
            print(text, file=sys.stderr)

    @contextmanager
    def progress(self, label: str, total: float, unit: str = "step") -> Iterator[Any]:
        with self.meter.stage(label), progress_bar(label, total, unit, self.shows_progress and self.ranks.first) as bar:
            yield bar


def _checkout(llama_cpp: PathLike) -> Path:
    folder = as_path(llama_cpp, "the folder of a llama.cpp checkout")
    if not (folder / "convert_hf_to_gguf.py").is_file():
        raise WorkbenchError(
            f"{folder} is no llama.cpp checkout: it has no convert_hf_to_gguf.py. Get one with "
            + Wording("`git clone https://github.com/ggml-org/llama.cpp`, and give its folder as {llama_cpp}.")
        )
    return folder.resolve()
