"""Every public function and method describes all its options, and has an example that runs."""

import doctest
import inspect
import re

import pytest
from matplotlib import pyplot

import workbench as wb
from tests.support.interface import public_names

PUBLIC = {name: value for name, value in public_names().items() if inspect.isroutine(value)}
CANNOT_FAIL = ("Report.to_frame", "Comparison.to_frame", "Family.to_frame", "Explorer.stop")


@pytest.fixture(scope="module")
def results(llama, sens, tmp_path_factory):
    """What the examples take for granted, under the names that the README gives them."""
    found = wb.search(sens, "6bpw", rounding="rtn", trials=1)
    checkpoint = wb.quantize(llama, found.recipe, tmp_path_factory.mktemp("examples") / "checkpoint")
    out, small = checkpoint.path.parent, {"samples": 4, "seq_len": 32}
    return {
        "comparison": wb.compare(llama, [wb.quantize(llama, x, out / x) for x in ("w4a16", "w8a16")], **small),
        "family": wb.run(llama, ["5bpw", "7bpw"], out=out / "family", rounding="rtn", **small),
        "wb": wb,
        "model": llama,
        "sens": sens,
        "found": found,
        "checkpoint": checkpoint,
        "report": wb.evaluate(llama, checkpoint),
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_it_describes_every_option_and_what_it_raises(name):
    text = inspect.getdoc(PUBLIC[name])
    described = re.findall(r"^    (\w+): \S", text.partition("Args:\n")[2].partition("\n\n")[0], re.MULTILINE)
    assert described == [option for option in inspect.signature(PUBLIC[name]).parameters if option != "self"]
    assert ("Raises:\n    WorkbenchError: " in text) == (name not in CANNOT_FAIL)


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_its_example_runs(name, results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = results | {"explorer": wb.explore(results["sens"], "6bpw", rounding="rtn")}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(example)
    pyplot.close("all")
    assert (outcome.failed, outcome.attempted > 0) == (0, True)
