"""The processes of one job under torchrun. Without torchrun there is one, and nothing here has any effect."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

from workbench.errors import PassingError, WorkbenchError

T = TypeVar("T")

# Ranks can wait hours for each other. A dead one is noticed by its closed connection, not by this.
_PATIENCE = timedelta(hours=48)


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's run of the items."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def exchange(self, data: bytes) -> Iterator[bytes]:
        """Every rank's data in turn. All ranks must call this, and read it to the end."""
        for sender in range(self.size):
            yield data if self.size == 1 else _broadcast(data if sender == self.rank else b"", sender)

    def all(self, flag: bool) -> bool:
        return set(self.exchange(bytes([flag]))) == {b"\x01"}

    def wait(self) -> None:
        self.all(True)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Run the block on one rank after the other."""
        for _ in range(self.rank + 1):
            self.wait()
        yield
        for _ in range(self.rank, self.size):
            self.wait()


ALONE = Ranks()
_current = ALONE


def current() -> Ranks:
    return _current


def _launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ


def require_alone(command: str) -> None:
    if _launched():
        raise WorkbenchError(f"`{command}` runs in one process. Under torchrun, use analyze, search and quantize.")


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """Only commands join. A program that calls us on one of its own ranks must not wait for the others."""
    global _current
    if not _launched():
        yield ALONE
        return

    import torch
    import torch.distributed as distributed

    from workbench.devices import choose_device

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    _current = Ranks(*(int(os.environ.get(name, 1)) for name in names))
    try:
        if (chosen := choose_device(device)).type == "cuda":
            torch.cuda.set_device(chosen)
        distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=_PATIENCE)
        yield _current
        _current.wait()
        distributed.destroy_process_group()
    finally:
        _current = ALONE


def _broadcast(data: bytes, sender: int) -> bytes:
    """As plain bytes: torch's helpers for objects would unpickle what arrives."""
    import numpy as np
    import torch
    import torch.distributed as distributed

    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    try:
        length = torch.tensor([len(data)], device=device)
        distributed.broadcast(length, sender)
        buffer = torch.tensor(np.frombuffer(data.ljust(int(length) + 1), np.uint8), device=device)
        distributed.broadcast(buffer, sender)
    except RuntimeError as error:
        raise PassingError(
            "Another rank has stopped; see its output for the cause. Finished work is kept: run the same command again."
        ) from error
    return buffer[:-1].cpu().numpy().tobytes()
