"""The processes of one job under torchrun. Without torchrun there is one, and nothing here has any effect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from workbench.errors import TransientError

T = TypeVar("T")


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
        """Whether every rank has set its flag. All ranks must call this."""
        return flag if self.size == 1 else _all(flag)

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
def _collective() -> Iterator[str]:
    """Yield the device on which the backend communicates."""
    import torch.distributed as distributed

    try:
        yield "cuda" if distributed.get_backend() == "nccl" else "cpu"
    except RuntimeError as error:
        raise TransientError(
            "Another rank has stopped; see its output for the cause. Finished work is kept: run the same command again."
        ) from error


def _all(flag: bool) -> bool:
    import torch

    with _collective() as device:
        lowest = torch.tensor([int(flag)], device=device)
        torch.distributed.all_reduce(lowest, torch.distributed.ReduceOp.MIN)
        return bool(lowest)


def _broadcast(data: bytes, sender: int) -> bytes:
    """As plain bytes: torch's helpers for objects would unpickle what arrives."""
    import numpy as np
    import torch

    with _collective() as device:
        length = torch.tensor([len(data)], device=device)
        torch.distributed.broadcast(length, sender)
        buffer = torch.tensor(np.frombuffer(data.ljust(int(length) + 1), np.uint8), device=device)
        torch.distributed.broadcast(buffer, sender)
        return buffer[:-1].cpu().numpy().tobytes()
