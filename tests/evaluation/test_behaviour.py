"""How long greedy answers follow the source's, and whether they loop or never stop."""

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.evaluation.behaviour import Questions, ends_in_a_loop

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

SMALL = {"text": tiny.OTHER_TEXT, "samples": 4, "seq_len": 96}
STOP = 1


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        ([*range(20), *[7] * 17], True),
        ([*range(20), *[7] * 8], False),  # A rule of dashes is no loop.
        ([9, 9, *[*range(12)] * 3, 0, 1], True),
        ([9, 9, *[*range(12)] * 2], False),  # Nor is a refrain.
        ([*[5, 6] * 20, *range(10, 20)], False),  # It found its way out.
        ([3], False),
    ],
)
def test_a_loop_is_three_turns_at_the_end(tokens, loops):
    assert ends_in_a_loop(tokens) == loops


def test_answers_count_up_to_their_stop_token(llama):
    long, short = list(range(10, 58)), [10, 11, 12, STOP, *[9] * 44]
    pairs = [
        ([10, 11, 12, STOP, *range(44)], short),  # What follows the stop is no part of an answer.
        (long, short),
        (long, long),  # The source is no briefer.
        ([10, *[8] * 47], long),
        ([STOP, *[8] * 47], long),
    ]
    found = Questions(tiny.opened(llama), 5, 96).behaviour(*zip(*pairs, strict=True))
    assert found.agreed == [4, 3, 48, 1, 0]
    assert found.runaway == [False, True, False, True, False]
    assert found.figures == {"agreed_tokens": 11.2, "runaway_share": 0.4}


def test_reports_comparisons_and_cards_have_what_transformers_generates(llama, tmp_path):
    fine, coarse = (
        wb.quantize(llama, {"bits": x, "group_size": 32, "extra_config": {}}, tmp_path / str(x)) for x in (8, 2)
    )
    report = wb.Report.load(wb.evaluate(llama, coarse, baselines=False, **SMALL).save(tmp_path / "report.json"))
    rows, agreed = Questions(tiny.opened(llama), 4, 96).rows, []
    models = [wb.simulate(llama, {"bits": 16, "extra_config": {}}), wb.simulate(llama, coarse)]
    for prompt in (torch.tensor([row[:-48]]) for row in rows):
        source, own = (x.generate(prompt, max_new_tokens=48, do_sample=False)[0, prompt.shape[1] :] for x in models)
        agreed.append(next((n for n, (a, b) in enumerate(zip(source, own, strict=False)) if a != b), len(source)))
    assert len(agreed) == 4
    assert report.results[0].behaviour.agreed == agreed
    assert report.source.behaviour.agreed == report.source.behaviour.source_lengths
    assert "loop or never stop" in repr(report)
    assert "never stop" in wb.model_card(report).path.read_text().lower()

    comparison = wb.compare(llama, {"fine": fine, "coarse": coarse}, **SMALL)
    frame = wb.Comparison.load(comparison.save(tmp_path / "c.json")).to_frame().set_index("name")
    assert frame.agreed_tokens["fine"] > 2 * frame.agreed_tokens["coarse"]
    assert frame.agreed_tokens["coarse"] == report.to_frame().agreed_tokens[1]
    assert len(comparison.source_generations) == 3


def test_a_streamed_model_is_asked_nothing(llama):
    report = wb.evaluate(llama, wb.Recipe.load("w8a16"), baselines=False, max_memory="1kB", **SMALL)
    assert report.results[0].behaviour is None
    assert "never stop" not in repr(report)
