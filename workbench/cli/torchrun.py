"""Joining the other processes that torchrun started.

Only commands join. A program that calls us on one of its own ranks must not be made to wait for the others.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from workbench.errors import WorkbenchError
from workbench.runtime.distributed import ALONE, Ranks, acting_as

# Ranks can wait hours for each other. A dead one is noticed by its closed connection, not by this.
_PATIENCE = timedelta(hours=48)


def _launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ


def require_alone(command: str) -> None:
    if _launched():
        raise WorkbenchError(f"`{command}` runs in one process. Under torchrun, use analyze, search and quantize.")


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    if not _launched():
        yield ALONE
        return

    import torch
    import torch.distributed as distributed

    from workbench.runtime.devices import choose_device

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    with acting_as(Ranks(*(int(os.environ.get(name, 1)) for name in names))) as ranks:
        if (chosen := choose_device(device)).type == "cuda":
            torch.cuda.set_device(chosen)
        distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=_PATIENCE)
        yield ranks
        ranks.wait()
        distributed.destroy_process_group()
