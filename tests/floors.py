"""The lowest versions that pyproject.toml allows users.

Without an argument, this prints them as pins. With a package's name, it prints that version. With `--check`, it fails
unless exactly those are installed.
"""

import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path


def floors():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines)
    found = {line: re.match(r"([\w-]+)>=([\d.]+)", line) for line in (*project["dependencies"], *extras)}
    if unbounded := [line for line, match in found.items() if not match]:
        sys.exit(f"{unbounded[0]} has no lower bound in pyproject.toml. Write it as NAME>=VERSION.")
    return dict(match.groups() for match in found.values())


def check():
    from packaging.version import Version

    wrong = {name: floor for name, floor in floors().items() if Version(version(name)) != Version(floor)}
    if wrong:
        sys.exit("\n".join(f"{name} is {version(name)}, and its floor is {floor}." for name, floor in wrong.items()))


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        print(floors()[sys.argv[1]] if sys.argv[1:] else "\n".join(map("==".join, floors().items())))
