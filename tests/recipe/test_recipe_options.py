"""Each key of a recipe and each option of a target is obeyed or refused, and exports name nothing local."""

import json
import math
import shutil
from types import SimpleNamespace

import gguf
import pytest

import workbench as wb
from tests.support import tiny
from workbench.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

OURS = {"format": "workbench-recipe", "format_version": 1, "bits": 4}
THEIRS = {"quant_method": "auto-round", "bits": 4}
_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "banana"}}
PLAIN = {"trials": 0, "rounding": "rtn"}


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (OURS | {"data_type": "banana"}, "unknown data_type 'banana'"),
        (OURS | {"extra_config": {"mlp": {"data_type": "q4_z"}}}, "unknown data_type 'q4_z'.*Did you mean q4_"),
        (THEIRS | {"data_type": "int_banana"}, "unknown data_type"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": _GROUP}}, "unknown data_type"),
        (OURS | {"group_size": True}, "group_size"),
        (OURS | {"runtime": "sglang"}, "Unknown runtime"),
        (OURS | {"runtime": "transformers", "target": "modelopt"}, "not for transformers"),
        ({"bits": 4, "extra_config": {}, "target": "mlx"}, 'Add "format"'),
    ],
)
def test_a_value_that_would_be_passed_over_is_refused(recipe, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.Recipe.load(recipe)


@pytest.mark.parametrize("name", ["int_sym_dq", "mx_fp4", "nv_fp", "fp8_e4m3", "block_fp8", "q4_k", "iq2_xxs"])
def test_the_data_types_of_other_tools_are_read(name):
    assert wb.Recipe.load(THEIRS | {"data_type": name}).layer_map.default.data_type == name


def test_a_setting_of_another_tool_that_no_recipe_holds_is_named():
    with pytest.warns(wb.WorkbenchWarning, match="left out.*mlp > bit = 8"):
        wb.Recipe.load(THEIRS | {"extra_config": {"mlp": {"bit": 8}}})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "mlx", "capability": 9}, "--capability"),
        ({"target": "mlx", "runtime": "vllm"}, "Leave out --runtime"),
        ({"target": "modelopt", "group_sizes": [64]}, "Leave out --group-sizes"),
        ({"runtime": "vllm", "fuse": False}, "--no-fuse"),
    ],
)
def test_an_option_that_the_target_has_no_use_for_is_refused(sens, options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.search(sens, "7bpw", **PLAIN, **options)


def test_such_an_option_is_left_to_the_targets_that_use_it(llama, sens, tmp_path):
    options = {"capability": 9, "runtime": "vllm"}
    family = wb.run(llama, "7bpw", target=["autoround", "mlx"], out=tmp_path, text=tiny.TEXT, samples=8, seq_len=32,
                    **PLAIN, **options)  # fmt: skip
    recipes = [report.recipe for report in family.reports.values()]
    assert [(recipe.capability, recipe.runtime) for recipe in recipes] == [(9, "vllm"), (8, None)]
    assert "quantization" in recipes[0].export("mlx")
    explorer = wb.explore(sens, "7bpw", group_sizes=[64], **options)
    explorer.set_menu(target="gguf")
    assert explorer.recipe.target == "gguf"


def test_check_holds_a_checkpoint_to_the_model_that_is_given(models, llama, tmp_path):
    written = wb.quantize(llama, "w8a16", tmp_path / "out")
    assert [wb.check(written, model=model).ok for model in (llama, models("deep"))] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("search s.npz --out r.json --budget 5bpw --budget 6bpw", "--budget is given more than once"),
        ("search s.npz --out r.json --budget 5bpw --bits 4 --bits 8", "with commas"),
        ("export w4a16 --out c.json --target mlx --target gguf", "--target is given more than once"),
        ("check w4a16 --device banana", "'banana' is not available"),
    ],
)
def test_the_command_line_passes_over_no_value(workbench, arguments, words):
    assert words in workbench(arguments)[0]


def test_json_output_has_null_for_what_is_not_finite(workbench, monkeypatch):
    figures = {"kl": math.inf, "rows": [math.nan, -math.inf, 1.5], "name": "Infinity"}
    monkeypatch.setattr(app.wb, "model_card", lambda *_, **__: SimpleNamespace(to_json=lambda: figures))
    printed = workbench("card report.json --json")[1]
    assert json.loads(printed, parse_constant=pytest.fail) == {
        "kl": None,
        "rows": [None, None, 1.5],
        "name": "Infinity",
    }


def test_what_the_explorer_saves_and_shows_names_no_local_file(llama, tmp_path):
    (text := tmp_path / "canary-notes.txt").write_text(tiny.TEXT)
    source = shutil.copytree(llama, tmp_path / "canary-model")
    explorer, out = wb.explore(wb.analyze(source, text, samples=4, seq_len=32), "7bpw"), tmp_path / "out"
    out.mkdir()
    shown = repr(explorer) + explorer._view.header.value + json.dumps(explorer._view.board.get_state(), default=str)
    explorer.save(out / "recipe.json")
    explorer.set_menu(target="gguf")
    explorer.export(out / "types.txt")
    assert gguf.GGUFReader(out / "types.imatrix.gguf").fields["imatrix.datasets"].contents() == ["file 1"]
    assert "canary" not in shown
    assert [path.name for path in out.iterdir() if b"canary" in path.read_bytes()] == []


def test_an_mlx_config_names_no_local_folder(models, tmp_path):
    source = tiny.altered(models("gemma3"), tmp_path / "canary", _name_or_path="/home/canary/runs/final")
    config = tiny.config_of(wb.quantize(source, "w8a16", tmp_path / "out", target="mlx").path)
    assert "optiq_vision" in config
    assert "canary" not in json.dumps(config)
