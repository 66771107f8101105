"""Runs that are cut off, or shared between ranks."""

import os
import subprocess
import sys

W4 = {"bits": 4, "group_size": 32, "extra_config": {"lm_head": {"bits": 8}}}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(monkeypatch, module, name, after):
    """Make a function raise KeyboardInterrupt once, at its call number `after`. Returns the list of calls."""
    calls, function = [], getattr(module, name)

    def interrupting(*arguments):
        calls.append(arguments)
        if len(calls) == after:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(module, name, interrupting)
    return calls


def two_ranks(*arguments):
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1")
    command = [sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | loopback, timeout=300)
