"""What `run` does unasked: how often it runs the model, what it measures, and what it says when."""

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.errors import TransientError
from workbench.rounding.quantizer import Quantizer
from workbench.runtime import cache
from workbench.schemes.scheme import FULL
from workbench.searching import trials
from workbench.sensitivity import gradients

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
TEXT = {"text": tiny.TEXT, "samples": 32, "seq_len": 16}


@pytest.fixture(scope="module")
def ran(models, tmp_path_factory):
    """A run, with what it said and when it began to round. Its prediction is taken to hold."""
    events, rounding, out = [], Quantizer._round, tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "_AS_PREDICTED", 10)
        patch.setattr("workbench.runtime.settings.Runtime.say", lambda _, text: events.append(text))
        patch.setattr(Quantizer, "_round", lambda *given: events.append("rounding") or rounding(*given))
        return wb.run(models("deep"), "5.3bpw", out=out, **TEXT), events, out


def test_the_report_counts_the_passes_of_each_stage(ran):
    report, _, out = ran
    passes = {stage.name: (stage.forward, stage.backward) for stage in report.stages if stage.forward}
    # In units of 32 sequences. The other parts have 8, 8 and 16, and the noise floor takes two more.
    assert passes == {
        "Measuring sensitivity": (1, 1),
        "Weighing the validation text": (0.25, 0.25),
        "Rounding (gptq)": (1.25, 1.25),
        "Searching": (2 * 0.5, 0),
        "Evaluating": (pytest.approx((1 + len(report.results)) * 0.5 + 2 / 32, abs=0.01), 0),
    }
    assert wb.Report.load(out / "report.json").stages == report.stages
    assert all(words in repr(report) for words in ("forward passes", "Writing the checkpoint", "Everything else"))


def test_only_the_baselines_of_the_verdict_are_rounded_and_in_the_one_pass(ran):
    report, events, _ = ran
    assert [own.name for own in report.results[1:3]] == ["uniform 4-bit", "rule-of-thumb mix"]
    assert not any(own.needs or "8-bit" in own.name for own in report.results)
    assert events.count("rounding") == 1
    assert abs(report.rival.bpw / report.results[0].bpw - 1) <= 0.02


def test_a_wider_menu_is_named_before_the_rounding_and_in_the_card(ran):
    report, events, _ = ran
    (said,) = [number for number, text in enumerate(events) if "--bits all is estimated" in text]
    assert said < events.index("rounding") and "vLLM 0.30" in events[said] and "SGLang" in events[said]
    assert f"{report.wider_menu_ratio:.0%} of this menu" in (report.checkpoint / "README.md").read_text()


def test_trials_go_on_only_if_the_first_misses_its_prediction(ran, sens, monkeypatch):
    assert ran[0].recipe.facts.trials == 1
    monkeypatch.setattr(trials, "_AS_PREDICTED", 1e-9)
    assert wb.search(sens, "5.5bpw", rounding="rtn").recipe.facts.trials > 1
    monkeypatch.setattr(trials, "_AS_PREDICTED", 10)
    assert wb.search(sens, "5.5bpw", rounding="rtn", trials=3).recipe.facts.trials == 3
    assert wb.search(sens, "5.5bpw", rounding="rtn", objective="p99").recipe.facts.trials > 1


def test_of_several_widths_one_scheme_each_is_rounded(sens):
    found = wb.search(sens, "5.5bpw", trials=0)
    for schemes in found.allocator.shortlist(found.budget).values():
        widths = [scheme.bits for scheme in schemes - {FULL}]
        assert len(set(widths)) == 1 or len(widths) <= len(set(widths)) + 1  # The one more is the knapsack's choice.


@pytest.mark.parametrize(
    ("family", "changes", "options", "packed"),
    [
        ("llama", {}, {}, True),
        ("llama", {}, {"target": "compressed-tensors"}, True),
        ("llama", {}, {"head": False}, False),
        ("llama", {}, {"target": "modelopt"}, False),  # TensorRT-LLM was not run.
        ("llama", {"vocab_size": 352}, {}, False),  # vLLM needs a multiple of 64.
        ("tied", {}, {}, False),
    ],
)
def test_an_untied_head_is_searched_where_it_loads_packed(tmp_path, family, changes, options, packed):
    sens = wb.analyze(tiny.build(family, tmp_path, **changes), data_free=True)
    found = wb.search(sens, "5bpw", **options)
    assert ("lm_head" in found.assignment) == packed
    assert not any("lm_head" in note for note in found.notes)
    assert wb.explore(found.recipe.changed()).recipe.layer_map.entries == found.recipe.layer_map.entries


def test_gptq_takes_no_expert_backwards_and_rounds_as_if_it_had(models, tmp_path, monkeypatch):
    from workbench.model.skeleton import Experts
    from workbench.rounding.hessians import Hessians

    found, advance, run = {}, Hessians.advance, Experts.forward

    def outputs_of(name):
        graphs, matrices = [], {}

        def watched(self, block, *rest):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Experts, "forward", lambda *x: graphs.append(x[1].requires_grad) or run(*x))
                advance(self, block, *rest)
            if type(self) is Hessians:
                matrices.update({layer: own.clone() for layer, own in self._outputs.items()})

        monkeypatch.setattr(Hessians, "advance", watched)
        monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / name))
        wb.quantize(models("qwen3_moe"), "w4a16", tmp_path / f"{name}-out", rounding="gptq", **TEXT)
        found[name] = any(graphs), matrices

    outputs_of("kept")
    monkeypatch.setattr(gradients, "_attention_outputs", lambda _: {})
    outputs_of("through")
    assert (found["kept"][0], found["through"][0]) == (False, True) and len(found["kept"][1]) == 8
    for layer, matrix in found["through"][1].items():
        assert torch.dist(found["kept"][1][layer], matrix) < 0.01 * matrix.norm()


def test_a_write_that_fails_on_its_thread_is_raised(tmp_path, monkeypatch):
    def full(*_):
        raise TransientError("The disk is full.")

    with (writer := cache.BackgroundWriter()):
        writer.write(tmp_path / "sound", [b"one", b"two"])
    assert cache.read_checksummed(tmp_path / "sound") == b"onetwo" and cache.is_sound(tmp_path / "sound")
    monkeypatch.setattr(cache, "write_checksummed", full)
    with pytest.raises(TransientError), writer:
        writer.write(tmp_path / "other", [b""])
