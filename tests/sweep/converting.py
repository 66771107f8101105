"""Starting llama.cpp's converter as a fork, which saves importing torch and transformers again for each type."""

import os
import signal
import sys
import traceback
from types import SimpleNamespace

from workbench.targets.gguf import converter, converter_process


def fork_the_converter():
    converter.subprocess = SimpleNamespace(Popen=_forked, PIPE=None)


def _forked(command, stderr, **_):
    (requests, asking), (answers, answering) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        for own, usual in ((requests, 0), (answering, 1), (stderr.fileno(), 2)):
            os.dup2(own, usual)
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        try:
            converter_process.main(*map(str, command[command.index(converter._SCRIPT) + 1 :]))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(answering)
    ends = {"kill": lambda: os.kill(child, signal.SIGKILL), "communicate": lambda: os.waitpid(child, 0)}
    return SimpleNamespace(stdin=os.fdopen(asking, "wb"), stdout=os.fdopen(answers, "rb"), **ends)
