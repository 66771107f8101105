"""The loading snippets of model cards, each run as it stands in its own runtime."""

import os
import re
import subprocess
import sys

import pytest

import workbench as wb
from tests import ROOT
from tests.support import gguf_models, llama_cpp, seeing, tiny
from workbench.display.card.body import HERE

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")


def snippet(model, target, folder, start):
    checkpoint = wb.quantize(model, "w8a16", folder / HERE, target=target)
    card = wb.model_card(wb.evaluate(model, checkpoint, tiny.TEXT, samples=2, seq_len=32, baselines=False))
    return re.search(rf"```\w+\n({start}.*?)\n```", card.text, re.DOTALL)[1]


def run(folder, *command, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=300, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("target", ["autoround", "compressed-tensors"])
def test_transformers(llama, tmp_path, target):
    use = "\nprint(model(**tokenizer('Hello', return_tensors='pt')).logits.isfinite().all())"
    assert "True" in run(tmp_path, sys.executable, "-c", snippet(llama, target, tmp_path, "from transformers") + use)


def test_a_vision_model_comes_with_its_processor(tmp_path):
    seeing.build("idefics3", model := tmp_path / "source")
    code = snippet(model, "compressed-tensors", tmp_path, "from transformers") + "\nprint(type(processor).__name__)"
    assert "Idefics3Processor" in run(tmp_path, sys.executable, "-c", code)


def test_mlx(llama, tmp_path):
    python = ROOT / ".venv-mlx/bin/python"
    assert run(tmp_path, python, "-c", snippet(llama, "mlx", tmp_path, "from mlx_lm")).strip()


def test_llama_cpp(tmp_path):
    line = snippet(gguf_models.build("llama", tmp_path / "source"), "gguf", tmp_path, "llama-cli")
    environment = os.environ | {"PATH": f"{llama_cpp.HOME / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    one_turn = " --single-turn -p Hello -n 4 -t 1"  # Else it waits for a reader.
    one_turn += " --seed 0 --grammar 'root ::= [a-z]+'"  # A random model writes broken UTF-8, on which it aborts.
    assert "Generation" in run(tmp_path, "sh", "-c", line + one_turn, env=environment, stdin=subprocess.DEVNULL)
