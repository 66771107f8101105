"""The public names and flags are a promise, and imports between the stages go one way."""

import ast
import graphlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import typer

import workbench as wb
from tests import SAMPLES
from tests.support.interface import public_names
from workbench.cli.app import app

PACKAGE = Path(wb.__file__).parent
# Each may import only what stands before it.
ORDER = """errors util runtime checkpoint schemes targets recipe text model sensitivity rounding searching writer
evaluation display pipeline publishing cli __main__""".split()  # noqa: SIM905


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [f"{'*' * (p.kind is p.KEYWORD_ONLY)}{p.name}{'=' * (p.default is not p.empty)}" for p in found]


def interface():
    """Names with their parameters: `*a` is keyword-only, and `a=` is optional."""
    public = public_names()
    found = {name: parameters(value) if inspect.isroutine(value) else [] for name, value in public.items()}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"workbench {name}"] = [f"{p.opts[0]}{'=' * (not p.required)}" for p in command.params]
    return {name: " ".join(words) for name, words in found.items()}


def test_the_interface_is_the_promised_one():
    """Add to the stored list with care, and never take from it."""
    assert interface() == json.loads((SAMPLES / "interface.json").read_text())


def test_imports_go_one_way():
    backwards = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("workbench"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                backwards |= {(owner, name) for name in used if ORDER.index(name) > ORDER.index(owner)}
    assert not backwards


def test_no_modules_import_each_other_even_lazily_or_for_types():
    names = {path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    names = {path: name.removesuffix(".__init__") for path, name in names.items()}
    graph = {name: set() for name in names.values()}
    for path, name in names.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in graph else node.module for member in members}
            elif isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
    assert "workbench.schemes.grids" in graph["workbench.schemes.gptq"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises with the cycle.


def test_work_on_headers_and_recipes_does_not_import_torch(llama):
    script = "import sys, workbench as wb; wb.inspect(sys.argv[1]); wb.check('w4a16', model=sys.argv[1])"
    script += "; wb.Recipe.load('w8a16').export(model=sys.argv[1])"
    script += "; import workbench.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, llama], check=False).returncode == 0


def test_the_architecture_page_lists_every_top_level_module_in_that_order():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.partition("## Modules")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)(?:/|\.py)`", table, re.MULTILINE) == [*ORDER, "__init__"]
    assert {path.stem for path in (*PACKAGE.glob("*.py"), *(p.parent for p in PACKAGE.glob("*/__init__.py")))} == {
        *ORDER,
        "__init__",
    }
