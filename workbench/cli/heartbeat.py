"""Ending a job of which one rank has gone silent.

An exchange has to wait hours for a rank that computes, and a machine that loses power or its network closes no
connection. So a thread on each rank keeps answering the others, whatever its rank is doing.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from workbench.errors import TransientError
from workbench.runtime.distributed import STOPPED, Ranks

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
