"""The command line."""

import json
import subprocess
import sys

import pytest

from tests.support import tiny


def test_each_stage_by_its_own_command(workbench, llama, tmp_path):
    def result(*arguments):
        code, output = workbench(*arguments, "--json --seed 0 --device cpu")
        assert code == 0
        return json.loads(output)

    assert result("inspect", llama)["blocks"] == 3
    assert result("analyze", llama, "--text words.txt --samples 8 --seq-len 32 --out s.npz")[0]["kl"] > 0
    found = result(
        "search s.npz --budget 7bpw --bits 4,8 --group-sizes 32 --pin layers.2.mlp=8 --trials 2 --out r.json"
    )
    result("export r.json --target AutoRound --out config.json")
    assert result("check config.json")["ok"]
    assert result("quantize", llama, "--recipe r.json --out q")["bytes"] == found["bytes"]
    written, exported = tiny.config_of(tmp_path / "q")["quantization_config"], tiny.config_of(tmp_path)
    unfused = {
        key: own for key, own in written["extra_config"].items() if not key.endswith(("qkv_proj", "gate_up_proj"))
    }
    assert written != exported == written | {"extra_config": unfused}
    assert len(result("evaluate", llama, "q --out report.json")["baselines"]) == 5
    assert len(result("search s.npz --frontier --budget 6bpw --trials 3 --out f.json")["points"]) == 3


def test_run_leaves_every_result_and_can_be_repeated(workbench, llama, tmp_path):
    for budget in ("6bpw", "75%"):
        code, output = workbench("run", llama, f"--budget {budget} --samples 8 --seq-len 32 --trials 2 --out job")
        assert code == 0
        assert "rule-of-thumb mix" in output
    names = {path.name for path in (tmp_path / "job").iterdir()}
    assert names == {"checkpoint", "recipe.json", "report.json", "sensitivity.npz", "study.db"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--budget 1kB", "below the smallest size"),
        ("--budget 6bpw --pin q_prj=8", "nearest name is 'q_proj'"),
        ("--budget 6bpw --pin q_proj", "PATTERN=BITS"),
        ("--budget 6bpw --bits four", "whole numbers"),
        ("--budget 6bpw --text absent.txt", "Cannot read absent.txt"),
        ("--budget 6bpw --target onnx", "Unknown target"),
    ],
)
def test_run_refuses_before_any_work(workbench, llama, tmp_path, monkeypatch, options, words):
    monkeypatch.setattr("workbench.model.runner.build_skeleton", None)
    message, _ = workbench("run", llama, options, "--out job")
    assert message.startswith("error: ")
    assert words in message
    assert not (tmp_path / "job").exists()


def test_check_fails_the_pipeline(workbench, tmp_path):
    (tmp_path / "c.json").write_text('{"bits": 4, "extra_config": {"model.layers.0.mlp.up_proj": {"bits": 8}}}')
    code, output = workbench("check c.json")
    assert code == 1
    assert "model.layers.0.mlp.gate_up_proj" in output


def test_help_and_recipe_commands_import_nothing_heavy(llama, tmp_path):
    commands = [["--help"], ["inspect", llama], ["export", "w8a16", "--model", llama, "--out", "c"], ["check", "c"]]
    script = (
        "import json, sys; from workbench.cli.app import app\n"
        "for command in json.loads(sys.argv[1]): app(command, standalone_mode=False)\n"
        "print({'torch', 'transformers', 'optuna', 'pandas', 'matplotlib'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, json.dumps(commands, default=str)]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "set()"


def test_out_never_replaces_a_file_of_the_model(workbench, llama, tmp_path):
    model = tiny.altered(llama, tmp_path / "model")
    code, _ = workbench("export w4a16 --model", model, "--out", model / "config.json")
    assert "would replace a file of a model" in code
    assert tiny.config_of(model) == tiny.config_of(llama)
