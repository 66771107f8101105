"""What the benchmarks have in common: their options, a way to time a whole process, and steps that are kept."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str
    cpu_seconds: float = 0.0  # Other work on the machine changes it less.


def parser(description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--model", default=MODEL)
    result.add_argument("--data", type=Path, help="a folder of texts, in place of the Hub's; see docs/benchmarks.md")
    result.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    return result


def measure(*command: object, env: dict[str, str] | None = None) -> Measured:
    """Run a command to its end. Peak memory is that of its largest process."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=os.environ | (env or {}))
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(seconds, peak, output.read(), usage.ru_utime + usage.ru_stime)


def last_json(output: str) -> dict:
    return json.loads(output.strip().splitlines()[-1])


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """A file or folder that is made once, and is there only when it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(draft := path.with_name(f"draft-{path.name}"), ignore_errors=True)
        make(draft)
        draft.rename(path)
    return path


def kept_figures(path: Path, find: Callable[[], object]) -> Any:
    return json.loads(kept(path, lambda draft: draft.write_text(json.dumps(find()))).read_text())
