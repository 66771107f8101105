"""The amount of text follows the model, and the model's own text makes up for a user's short or narrow one."""

import json

import numpy as np
import pytest

import workbench as wb
from tests import SAMPLES
from tests.support import tiny
from workbench.checkpoint.layout import Layer, Layout
from workbench.model.memory import default_samples
from workbench.runtime.hardware import Hardware

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

CPU, GPU, LARGE = Hardware.assumed(False, None), Hardware.assumed(True, 24 * 10**9), Hardware.assumed(True, 80 * 10**9)
SHORT = {"text": {"notes": tiny.TEXT[:1200]}, "seq_len": 32}
W4 = {"bits": 4, "group_size": 32, "extra_config": {}}


def shaped(hidden, inner, depth, experts=0):
    """Blocks of three layers, or of that many experts of which a token takes two."""
    layers = [Layer("lm_head", "head", "head", 50_000, hidden, "lm_head.weight")]
    for block, expert in np.ndindex(depth, max(experts, 1)):
        for role, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            name, kind = f"model.layers.{block}.experts.{expert}.{role}", "expert" if experts else "linear"
            place = ("experts", expert) if experts else ()
            layers.append(Layer(name, kind, role, *shape, name, block, *place))
    config = {"hidden_size": hidden, "num_experts": experts, "num_experts_per_tok": 2}
    return Layout("shaped", config, "BF16", "BF16", "model.layers", False, tuple(layers), (), {})


@pytest.mark.parametrize(
    ("shapes", "sequences"),
    [
        ((576, 1536, 30), [32, 128, 512]),
        ((2048, 8192, 4), [128, 512, 512]),  # Four tokens for each input on a CPU, and sixteen on a GPU.
        ((1024, 512, 8, 16), [128, 512, 512]),  # An expert sees an eighth of them.
        ((4096, 14336, 32), [32, 512, 512]),  # More would take a CPU too long.
        ((8192, 28672, 80), [32, 256, 256]),  # The hidden states of more would outweigh the model.
    ],
)
def test_the_default_text_follows_the_widest_layer_within_the_time_of_the_device(shapes, sequences):
    assert [default_samples(shaped(*shapes), hardware, 256) for hardware in (CPU, GPU, LARGE)] == sequences


def sizes(analysis):
    return len(analysis.text["calibration"]), len(analysis.text.get("supplement", ()))


def test_short_text_is_filled_up_with_the_models_own_and_a_note_says_so(llama, tmp_path):
    with pytest.warns(
        wb.WorkbenchWarning, match="16 sequences of the model's own text beside your 16.*--own-samples 0"
    ):
        analysis = wb.analyze(llama, **SHORT)
    assert sizes(analysis) == sizes(wb.Sensitivity.load(analysis.save(tmp_path / "s.npz"))) == (16, 16)
    alone = wb.analyze(llama, **SHORT, samples=16)
    assert sizes(alone) == (16, 0)
    assert analysis.domains == ["notes"]
    np.testing.assert_allclose(analysis.to_frame()["kl"], alone.to_frame()["kl"], rtol=1e-3)
    with pytest.raises(wb.WorkbenchError, match="lower --samples"):
        wb.analyze(llama, **SHORT, own_samples=0)


def test_only_narrow_text_gets_a_quarter_more(llama):
    words = tiny.TEXT.split()
    chats = [[{"role": "user", "content": " ".join(words[start : start + 20])}] for start in range(0, 600, 20)]
    broad = {"chat": chats, "a": " ".join(words[600:1300]), "b": " ".join(words[1300:])}
    assert sizes(wb.analyze(llama, broad, seq_len=32)) == (32, 0)
    assert sizes(wb.analyze(llama, broad | {"chat": " ".join(words[:600])}, seq_len=32)) == (32, 8)
    assert sizes(wb.analyze(llama, tiny.TEXT, seq_len=32)) == (32, 8)
    assert sizes(wb.analyze(llama, tiny.TEXT, seq_len=32, own_samples=0)) == (32, 0)


@pytest.mark.parametrize(("memory", "kind"), [(None, "own"), ("1kB", "built-in")])
def test_the_supplement_changes_the_rounding_and_a_replay_takes_the_same(llama, memory, kind, tmp_path, monkeypatch):
    text = {"text": {"notes": (tiny.TEXT[:1200], 2), "more": (tiny.OTHER_TEXT[:600], 1)}}
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    first = wb.quantize(llama, W4, tmp_path / "first", rounding="gptq", seq_len=32, max_memory=memory, **text)
    recorded = json.loads((first.path / "workbench_recipe.json").read_text())["provenance"]["calibration"]
    assert (recorded["supplement"], recorded["samples"] + recorded["own_samples"]) == (kind, 32)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "empty"))
    again = wb.quantize(llama, wb.Recipe.load(first.path), tmp_path / "again", **text)
    alone = wb.quantize(llama, wb.Recipe.load(first.path), tmp_path / "alone", own_samples=0, **text)

    def share_equal(other):
        ours, theirs = tiny.tensors_of(first.path), tiny.tensors_of(other.path)
        return np.mean([(ours[name] == theirs[name]).float().mean() for name in ours if name.endswith("qweight")])

    assert share_equal(again) > 0.95
    assert share_equal(alone) < 0.7


def test_the_card_gives_the_supplement_and_the_command_that_repeats_it(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")
    report = wb.run(llama, "6bpw", out=tmp_path, trials=0, **SHORT)
    card = (report.checkpoint / "README.md").read_text()
    assert "for the rounding 16 more of text that the model wrote itself" in card
    assert "--own-samples 16" in card
    assert set(report.domains) == {"notes"}


@pytest.mark.parametrize(("options", "message"), [({"text": None}, "Pass --text"), ({"own_samples": -1}, "from 0 to")])
def test_a_supplement_that_cannot_be_meant_is_refused(llama, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.analyze(llama, **SHORT | {"own_samples": 4} | options)


def test_version_3_sensitivities_keep_their_supplement():
    analysis = wb.Sensitivity.load(SAMPLES / "sensitivity-v3.npz")
    assert (sizes(analysis), analysis.facts.calibration.own_samples) == ((4, 3), 3)
    assert {len(weights) for weights in analysis.statistics.token_weights.values()} == {7}
