import gc
import os
import sys
import warnings

import pytest

from tests.support import tiny
from workbench import cli

os.environ["WORKBENCH_PROGRESS"] = "0"
os.environ["WORKBENCH_DTYPE"] = "float32"
gc.set_threshold(50_000)  # As the command line does. torch and transformers leave a million objects to walk.


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    """One for each file, so that no result depends on which files a worker ran before."""
    os.environ["WORKBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a tiny random model, built once. Copy it before changing it."""
    root = tmp_path_factory.mktemp("models")

    def get(family):
        if not (root / family).exists():
            tiny.build(family, root / family)
        return root / family

    return get


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def analyses(models):
    """`analyses("llama")` is that model's Sensitivity, on a little text."""
    import workbench as wb

    return lambda family: wb.analyze(models(family), tiny.TEXT, samples=8, seq_len=32)


@pytest.fixture(scope="module")
def sens(analyses, private_cache):
    return analyses("llama")


@pytest.fixture
def workbench(monkeypatch, capsys, tmp_path):
    """Run a command; return its exit value and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)
    (tmp_path / "words.txt").write_text(tiny.TEXT)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["workbench", *(word for a in arguments for word in _words(a))])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return call


def _words(argument):
    return argument.split() if isinstance(argument, str) else [str(argument)]
