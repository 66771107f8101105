"""What the benchmarks have in common: their texts, and a way to time a whole process."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def parser(description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--model", default=MODEL)
    result.add_argument("--data", type=Path, default=Path("../shared/data"), help="see docs/benchmarks.md")
    result.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    return result


def domain_files(data: Path, out: Path) -> dict[str, Path]:
    """Evaluation text, which nothing is calibrated on. The code is from Python's standard library."""
    out.mkdir(parents=True, exist_ok=True)
    library = Path(sysconfig.get_path("stdlib"))
    modules = ("argparse", "calendar", "difflib", "fractions", "ipaddress", "pathlib", "statistics", "tarfile")
    sources = [path.read_text(encoding="utf-8") for name in modules for path in library.glob(f"{name}.py")]
    (out / "code.txt").write_text("\n".join(sources), encoding="utf-8")
    names = {"wiki": "wiki.test.raw", "chat": "chat-oasst.jsonl", "maths": "math-gsm8k.jsonl"}
    return {domain: data / name for domain, name in names.items()} | {"code": out / "code.txt"}


def measure(*command: object, env: dict[str, str] | None = None) -> Measured:
    """Run a command to its end. Absmax memory is that of its largest process."""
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
        return Measured(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.read())


def last_json(output: str) -> dict:
    return json.loads(output.strip().splitlines()[-1])
