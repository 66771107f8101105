"""Running a program in the environment of another runtime."""

import subprocess

from tests import ROOT


def run(environment, program, *arguments):
    command = [ROOT / f".venv-{environment}" / "bin" / program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
