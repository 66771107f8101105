"""Joining the other processes that torchrun started.

Only commands join. A program that calls us on one of its own ranks must not be made to wait for the others.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

from workbench.errors import TransientError, WorkbenchError
from workbench.runtime.distributed import STOPPED, Ranks
from workbench.runtime.settings import Runtime

# Ending a job of which one rank has gone silent.
#
# An exchange has to wait hours for a rank that computes, and a machine that loses power or its network closes no
# connection. So a thread on each rank keeps answering the others, whatever its rank is doing.

BEAT_SECONDS = 2
GRACE_SECONDS = 30  # For this rank to end by itself, with its own message.


@contextmanager
def watching(ranks: Ranks) -> Iterator[None]:
    """`ranks` have a group that serves nothing else. Its timeout is the longest silence."""
    ended = threading.Event()

    def beat() -> None:
        with suppress(TransientError):
            while ranks.all(not ended.wait(BEAT_SECONDS)):
                pass
        if not ended.wait(GRACE_SECONDS):
            print(f"error: {STOPPED}", file=sys.stderr, flush=True)
            os._exit(1)  # Nothing interrupts an exchange that waits. A rerun resumes, as after a kill.

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


_LONGEST_WAIT = timedelta(days=30)  # For a rank that is alive and computes.
LONGEST_SILENCE = timedelta(minutes=5)  # Of a rank that has yet to join, or of its heartbeat.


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
    ranks = Ranks(*(int(os.environ.get(name, 1)) for name in names))
    if (device := replace(runtime, ranks=ranks).device).type == "cuda":
        torch.cuda.set_device(device)
    # Only bytes on the host are exchanged, so gloo serves on CUDA too. Unlike NCCL, it notices a closed connection.
    distributed.init_process_group("gloo", timeout=LONGEST_SILENCE)
    patient = ranks._replace(group=distributed.new_group(timeout=_LONGEST_WAIT))
    with watching(ranks):
        yield replace(runtime, ranks=patient)
        patient.wait()
    # Not after an error: the others would fail first, and torchrun would end this rank before it has told the cause.
    distributed.destroy_process_group()
