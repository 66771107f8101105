"""What a plan needs to know of a device. Importing this does not import torch."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Speeds(NamedTuple):
    """What is sustained, which is about half of what data sheets give."""

    float32: float  # Operations a second in matrix products.
    bfloat16: float
    memory: float  # Bytes a second.
    launch: float  # Seconds that Python and torch take to start one operation.
    wait: float  # Seconds that a copy between host and device costs, however small.
    reading: float  # Bytes a second, from the checkpoint to the device.
    writing: float = 0.8e9  # Bytes a second that the host packs, hashes and writes to disk.


H100 = Speeds(40e12, 500e12, 2.5e12, 8e-6, 20e-6, 2e9)
_CONSUMER_GPU = Speeds(25e12, 80e12, 0.7e12, 8e-6, 20e-6, 1.5e9)
_CORE = Speeds(50e9, 200e9, 8e9, 3e-6, 0, 1e9)
_LARGE_GPU = 38e9


class Hardware(NamedTuple):
    kind: str  # cuda, mps or cpu
    number_bytes: int  # In the model's passes.
    free: int  # Bytes that the job may take on the device.
    total: int  # The same on an idle device. Defaults go by this, so that a rerun has the same ones.
    host_free: int  # Of the host's memory beside a GPU.
    threads: int = 1

    @property
    def gpu(self) -> bool:
        """Whether it is a GPU with memory of its own."""
        return self.kind == "cuda"

    @property
    def large(self) -> bool:
        return self.gpu and self.total >= _LARGE_GPU

    @property
    def speeds(self) -> Speeds:
        if self.gpu:
            return H100 if self.large else _CONSUMER_GPU
        cores = self.threads**0.8
        return _CORE._replace(float32=_CORE.float32 * cores, bfloat16=_CORE.bfloat16 * cores)

    @classmethod
    def assumed(cls, gpu: bool, memory: int | None) -> "Hardware":
        """Describe the hardware without asking torch: a GPU of this `memory`, or else this machine's CPU."""
        host = free_host_memory()
        if gpu and memory:
            return cls("cuda", 2, memory, memory, host)
        return cls("cpu", 4, memory or host, memory or host, 0, psutil.cpu_count(logical=False) or 1)


def may_have_gpu() -> bool:
    return "torch" in sys.modules or shutil.which("nvidia-smi") is not None


def free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container's limit, which psutil does not see.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
