import os

import pytest

from tests import tiny

os.environ["WORKBENCH_PROGRESS"] = "0"
os.environ["WORKBENCH_DTYPE"] = "float32"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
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


@pytest.fixture(scope="session")
def sens(analyses):
    return analyses("llama")
