"""The prompts from which a model writes its own text."""

import shutil

import numpy as np
import pytest

import workbench as wb
from tests import SAMPLES, released
from tests.released import trials_in
from tests.support import tiny
from tests.support.chats import WITH_TOOLS
from workbench.text.prompts import prompts

SAMPLE = SAMPLES / "own-text-v1"  # Of `run` at commit 8ebe430, with these settings.
SETTINGS = {"samples": 4, "seq_len": 32}
SWITCHED = "{% if add_generation_prompt %}<s>assistant: {{ '<think>' if enable_thinking }}{% endif %}"


def decoded(tokenizer, length=512):
    found = {}
    for domain, tokens in prompts(tokenizer, 28, length, 0):
        assert 0 < len(tokens) <= length * 3 // 4
        found.setdefault(domain, []).append(tokenizer.decode(tokens))
    return found


def test_tools_and_reasoning_come_only_with_a_template_that_has_them():
    tokenizer = tiny.tokenizer()
    assert list(decoded(tokenizer)) == ["prose", "chat", "code", "maths", "languages"]
    tokenizer.chat_template = WITH_TOOLS + SWITCHED
    found = decoded(tokenizer)
    assert len(set(found["tools"])) == 4
    assert all(text.startswith('<s>tools: [{"type": "function"') for text in found["tools"])
    assert all(text.endswith("<think>") for text in found["reasoning"])
    assert all(text.endswith("assistant: ") for text in found["chat"] + decoded(tokenizer, 64)["tools"])


def test_languages_are_those_that_the_vocabulary_spells():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    def letters(alphabet):
        backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(["?!", *alphabet])}, [], unk_token="?!"))
        backend.decoder = decoders.Fuse()
        return PreTrainedTokenizerFast(tokenizer_object=backend)

    latin = list(map(chr, range(32, 127)))
    assert any("\u4e00" <= text[0] <= "\u9fff" for text in decoded(tiny.tokenizer())["languages"])
    assert "languages" not in decoded(letters(latin))
    german = decoded(letters([*latin, "ä"]))["languages"]
    assert {text.split()[0] for text in german} <= {"Die", "Forscher", "Am"}


@pytest.mark.filterwarnings("error::workbench.WorkbenchWarning")
def test_a_templates_preamble_neither_counts_in_kl_nor_makes_own_text_look_seen(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text(WITH_TOOLS + SWITCHED)
    sens = wb.Sensitivity.load(wb.analyze(model, samples=16, seq_len=128).save(tmp_path / "s.npz"))
    test = sens.text["test"]
    assert dict(zip(test.domains, test.counted.sum(1), strict=True)) == dict.fromkeys(sens.domains, 128) | {"tools": 33}
    recipe = {"bits": 4, "group_size": 32, "extra_config": {}}
    checkpoint = wb.quantize(model, recipe, tmp_path / "out", rounding="weighted", sensitivity=sens)
    for samples, expected in ((None, test.domains), (7, tuple(sens.domains))):
        report = wb.evaluate(model, checkpoint, baselines=False, samples=samples)
        assert (report.domains, report.proof.proven) == (expected, True)


@pytest.fixture
def dense(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return released.build(tmp_path / "dense")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_a_released_run_on_the_models_own_text_resumes_and_a_new_one_has_new_text(dense, tmp_path):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    stored, earlier = trials_in(run / "study.db"), wb.Sensitivity.load(run / "sensitivity.npz")
    wb.run(dense, "6bpw", out=run, trials=3, **SETTINGS)
    assert trials_in(run / "study.db") == stored
    new = wb.analyze(dense, **SETTINGS)
    assert (new.key != earlier.key, new.facts.calibration.text_version) == (True, 2)


def test_a_released_recipe_is_replayed_on_the_text_of_its_version(dense, tmp_path):
    earlier = wb.Sensitivity.load(SAMPLE / "sensitivity.npz")
    again = wb.quantize(dense, SAMPLE / "recipe.json", tmp_path / "out").recipe.analysis
    assert again.key == earlier.key
    # A draw can fall otherwise on another machine, and the rest of its sequence with it.
    assert np.mean(again.text["test"].tokens == earlier.text["test"].tokens) > 0.7
