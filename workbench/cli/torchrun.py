"""Joining the other processes that torchrun started.

Only commands join. A program that calls us on one of its own ranks must not be made to wait for the others.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

from workbench.errors import WorkbenchError
from workbench.runtime.distributed import Ranks
from workbench.runtime.settings import Runtime

# Ranks can wait hours for each other. A dead one is noticed by its closed connection, not by this.
_TIMEOUT = timedelta(hours=48)


def _launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ


def require_alone(command: str) -> None:
    if _launched():
        raise WorkbenchError(f"`{command}` runs in one process. Under torchrun, use analyze, search and quantize.")


@contextmanager
def joined(runtime: Runtime) -> Iterator[Runtime]:
    """Yield `runtime` with this process's place among the ranks."""
    if not _launched():
        yield runtime
        return

    import torch
    import torch.distributed as distributed

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    runtime = replace(runtime, ranks=Ranks(*(int(os.environ.get(name, 1)) for name in names)))
    if runtime.device.type == "cuda":
        torch.cuda.set_device(runtime.device)
    distributed.init_process_group("nccl" if runtime.device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield runtime
    runtime.ranks.wait()
    distributed.destroy_process_group()
