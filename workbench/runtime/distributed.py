"""The processes of one job under torchrun. Without torchrun there is one, and nothing here has any effect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from workbench.errors import TransientError

T = TypeVar("T")
STOPPED = "Another rank has stopped; see its output for the cause. Finished work is kept: run the same command again."


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None  # A gloo process group. None: torch's default one.

    @property
    def first(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's run of the items."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def exchange(self, data: bytes) -> Iterator[bytes]:
        """Every rank's data in turn. All ranks must call this, and read it to the end."""
        for sender in range(self.size):
            yield data if self.size == 1 else _broadcast(data if sender == self.rank else b"", sender, self.group)

    def all(self, flag: bool) -> bool:
        """Whether every rank has set its flag. All ranks must call this."""
        return flag if self.size == 1 else _all(flag, self.group)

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


@contextmanager
def _collective() -> Iterator[None]:
    """Around the exchange alone: torch raises the same type when this rank itself runs out of memory."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TransientError(STOPPED) from error


def _all(flag: bool, group: Any) -> bool:
    import torch

    lowest = torch.tensor([int(flag)], device="cpu")
    with _collective():
        torch.distributed.all_reduce(lowest, torch.distributed.ReduceOp.MIN, group=group)
    return bool(lowest)


def _broadcast(data: bytes, sender: int, group: Any) -> bytes:
    """Send data as plain bytes: torch's helpers for objects would unpickle what arrives."""
    import numpy as np
    import torch

    length = torch.tensor([len(data)], device="cpu")
    with _collective():
        torch.distributed.broadcast(length, sender, group=group)
    buffer = torch.tensor(np.frombuffer(data.ljust(int(length) + 1), np.uint8), device="cpu")
    with _collective():
        torch.distributed.broadcast(buffer, sender, group=group)
    return buffer[:-1].numpy().tobytes()
