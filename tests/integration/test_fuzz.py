"""A few seeded cases for each parser. tests/fuzz.py runs more."""

import pytest

from tests.fuzz import PARSERS, Fuzzer

CASES = {"model": 60, "sensitivity": 60, "study": 12}


@pytest.fixture(scope="module")
def fuzzer(models, tmp_path_factory):
    return Fuzzer(models, tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_input_raises_only_our_own_error(fuzzer, parser):
    outcomes = fuzzer.run(parser, range(CASES.get(parser, 200)))
    assert outcomes.keys() == {"read", "refused"}, "\n".join(fuzzer.faults.values())
