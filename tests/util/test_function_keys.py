"""No stored result answers for a user's function unless it is known to be the same."""

import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.schemes.nearest import rtn
from workbench.schemes.roundings import ROUNDINGS, Rounding
from workbench.util import content
from workbench.util.content import content_key

SEARCH = {"budget": "5.5bpw", "rounding": "rtn"}

# Each defines `f`, and has one place for a number.
SOURCES = {
    "constant": "def f(m): return m + {}",
    "inner function": "def f(m): return sum(map(lambda x: x * {}, m))",
    "closure": "f = (lambda k: lambda m: m + k)({})",
    "global": "K = {}\ndef f(m): return m + K",
    "global in a comprehension": "K = {}\ndef f(m): return [x + K for x in m]",
    "helper": "def g(m): return m + {}\ndef f(m): return g(m)",
    "global of a helper": "K = {}\ndef g(m): return f(m - K)\ndef f(m): return g(m)",
    "cached helper": "@functools.cache\ndef g(): return {}\ndef f(m): return g()",
    "default": "def f(m, k={}): return m + k",
    "keyword default": "def f(m, *, k={}): return m + k",
    "attribute": "def f(m): return f.k\nf.k = {}",
    "partial": "f = functools.partial(lambda m, k: m + k, k={})",
    "decorated": "@torch.no_grad()\ndef f(m): return m + {}",
    "object": "class F:\n def __call__(self, m): return self.k\nf = F()\nf.k = {}",
    "slots": "class F:\n __slots__ = ('k',)\n def __call__(self, m): return self.k\nf = F()\nf.k = {}",
    "base class": "class B:\n def k(self): return {}\nclass F(B):\n def __call__(self, m): return self.k()\nf = F()",
    "method": "@dataclasses.dataclass\nclass F:\n k: int\n def score(self, m): return self.k\nf = F({}).score",
    "tensor": "T = torch.zeros(5000, dtype=torch.bfloat16)\nT[2500] = {}\ndef f(m): return T.sum()",
    "array": "A = np.zeros(5000)\nA[2500] = {}\ndef f(m): return np.sqrt(A).sum()",
    "set": "S = set('abcdef{}')\ndef f(m): return m in S",
    "module of torch": "L = torch.nn.LeakyReLU({})\ndef f(m): return L(m)",
}
PRELUDE = "import dataclasses, functools, numpy as np, torch\n"


def defined(source, number):
    scope = {"__name__": "__main__"}
    exec(PRELUDE + source.format(number), scope)
    return scope["f"]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_key_follows_all_that_a_function_reaches(source):
    first, again, other = (content_key(defined(source, number)) for number in (1, 1, 2))
    assert first == again != other


def test_a_key_is_the_same_in_another_process():
    program = "from workbench.util.content import content_key\nS = set('abcdef')\nprint(content_key(lambda m: m in S))"
    keys = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(keys) == 1


def test_what_may_read_more_than_its_content_has_no_lasting_key():
    path, lock = Path("answers.txt"), threading.Lock()

    def importing(model):
        import my_scores

        return my_scores.score(model)

    unknown = [
        lambda model: open(path),  # noqa: PTH123, SIM115
        lambda model: path.read_text(),
        lambda model: torch.load("answers.pt"),
        lambda model: np.loadtxt("answers.txt"),
        lambda model: os.environ["TASK"],
        lambda model: subprocess.run(["score"], check=True),
        lambda model: globals()["SEARCH"],
        lambda model: lock,
        importing,
    ]
    assert [content_key(function) == content_key(function) for function in unknown] == [False] * len(unknown)


def loss_on(words):
    ids = torch.tensor([tiny.tokenizer()(words).input_ids])
    return lambda model: model(input_ids=ids, labels=ids).loss.item()


def test_an_objective_on_other_data_gets_its_own_study_and_the_same_one_resumes(sens, tmp_path):
    options = SEARCH | {"trials": 3, "storage": tmp_path / "study.db"}
    first, second, again = (
        wb.search(sens, objective=loss_on(words[:100]), **options) for words in (tiny.TEXT, tiny.OTHER_TEXT, tiny.TEXT)
    )
    alone = wb.search(sens, objective=loss_on(tiny.OTHER_TEXT[:100]), **options | {"storage": None})
    assert second.recipe.provenance == alone.recipe.provenance != first.recipe.provenance
    assert again.study.study_name == first.study.study_name != second.study.study_name
    assert len(again.study.trials) == 3
    assert again.recipe.provenance == first.recipe.provenance


def test_an_objective_that_reads_a_file_is_called_again(sens, tmp_path):
    file, options = tmp_path / "score.txt", SEARCH | {"trials": 2, "storage": tmp_path / "study.db"}
    for score in (1, 2):
        file.write_text(str(score))
        found = wb.search(sens, objective=lambda model: float(file.read_text()), **options)
        assert [trial.value for trial in found.study.trials] == [score, score]


def test_another_sampler_proposes_its_own_trials(sens, tmp_path):
    options = SEARCH | {"trials": 3, "storage": tmp_path / "study.db"}
    first, other, again = (
        wb.search(sens, sampler=optuna.samplers.RandomSampler(seed), **options).study for seed in (1, 2, 1)
    )
    assert first.trials[2].params != other.trials[2].params
    assert again.study_name == first.study_name


class Shrunk(Rounding):
    name, summary, typical_kl_ratio = "shrunk", "weights are shrunk first", 2.0

    def __init__(self, factor):
        self.factor = factor

    def round(self, weight, grid, importance):
        return rtn(self.factor * weight, grid)


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_an_edited_rounding_takes_no_layers_trials_or_prices_of_the_earlier_one(sens, tmp_path, monkeypatch):
    options, found = {"budget": "5.5bpw", "rounding": "shrunk", "storage": tmp_path / "study.db"}, []
    for factor in (1.0, 0.5):
        monkeypatch.setitem(ROUNDINGS, "shrunk", Shrunk(factor))
        found.append(wb.search(found[0].sensitivity if found else sens, trials=1, **options))
    assert found[1].study.best_value > 5 * found[0].study.best_value
    unmeasured = [wb.search(own, trials=0, **options).predicted_kl for own in (sens, found[0].sensitivity)]
    assert unmeasured[0] == unmeasured[1]


def test_an_edit_to_the_source_of_the_roundings_changes_their_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "__file__", str(tmp_path / "util" / "content.py"))
    (tmp_path / "schemes").mkdir()
    identities = []
    for code in ("DAMPING = 0.01", "DAMPING = 0.01", "DAMPING = 0.1"):
        (tmp_path / "schemes" / "gptq.py").write_text(code)
        identities.append(ROUNDINGS["gptq"].identity)
    assert identities[0] == identities[1] != identities[2]


def test_a_recipe_holds_nothing_of_a_failing_objectives_data_or_of_the_storage(sens, tmp_path):
    def score(model, file):
        raise KeyError(f"no canary in {file}")

    score.__name__ = "score_of_canary"
    objective = functools.partial(score, file=tmp_path / "canary.txt")
    with pytest.warns(wb.WorkbenchWarning, match="no canary in"):
        found = wb.search(sens, objective=objective, storage=tmp_path / "canary.db", **SEARCH)
    assert "score(model) raised KeyError" in found.recipe.provenance["stopped"]
    assert "canary" not in json.dumps(found.recipe.to_json())


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_a_run_writes_its_checkpoint_again_after_an_edit_to_the_rounding(llama, tmp_path, monkeypatch):
    options, kl = {"text": tiny.TEXT, "samples": 4, "seq_len": 32, "trials": 0, "rounding": "shrunk"}, []
    for factor in (1.0, 0.5):
        monkeypatch.setitem(ROUNDINGS, "shrunk", Shrunk(factor))
        kl.append(wb.run(llama, "6bpw", out=tmp_path, **options).kl)
    assert kl[1] > 5 * kl[0]


def test_an_edit_to_a_models_own_code_is_analysed_again(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "edited.Config", "AutoModelForCausalLM": "edited.Model"}
    model, keys = tiny.altered(llama, tmp_path / "model", model_type="edited", auto_map=classes), []
    for version in (1, 1, 2):
        (model / "edited.py").write_text(
            "import transformers\nclass Config(transformers.LlamaConfig):\n    model_type = 'edited'\n"
            f"class Model(transformers.LlamaForCausalLM):\n    config_class, version = Config, {version}\n"
        )
        keys.append(wb.analyze(model, tiny.TEXT, 2, 8, trust_remote_code=True).key)
    assert keys[0] == keys[1] != keys[2]


def test_a_checkpoint_does_not_repeat_the_error_that_an_older_recipe_quotes(sens, llama, tmp_path):
    recipe = wb.search(sens, trials=0, **SEARCH).recipe.to_json()
    recipe["provenance"]["stopped"] = "every one failed (f(model) raised OSError: /canary), so this is the knapsack"
    stopped = wb.Recipe.load(wb.quantize(llama, recipe, tmp_path / "out").path).provenance["stopped"]
    assert stopped == "every one failed (f(model) raised OSError), so this is the knapsack"
