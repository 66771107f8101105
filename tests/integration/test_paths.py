"""Paths, folders and names as people have them. Text is in test_text, and configs are in test_other_configs."""

import json
import shutil
from pathlib import Path

import pytest

import workbench as wb
from tests.support import tiny
from workbench.util.console import parse_budget


def test_every_command_takes_paths_with_spaces_accents_and_a_tilde(workbench, llama, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    place = Path("~/mes modèles 100% [v2]")
    shutil.copytree(llama, place.expanduser() / "bébé")
    shutil.copy("words.txt", place.expanduser() / "é é.txt")
    model, job, text = place / "bébé", place / "job?", place / "é é.txt"
    small = "--samples 4 --seq-len 16"
    for command in (
        ("run", model, "--budget 7bpw --trials 1 --rounding RTN --text", text, small, "--out", job),
        ("search", job / "sensitivity.npz", "--budget 7bpw --trials 0 --target MLX --out", place / "r é.json"),
        ("export", place / "r é.json", "--out", place / "c é.json"),
        ("quantize", model, "--recipe", place / "c é.json", "--out", place / "q é"),
        ("check", place / "q é"),
        ("evaluate", model, place / "q é", small, "--no-baselines --text", text, "--out", place / "e é.json"),
    ):
        assert workbench(*command)[0] == 0
    assert wb.Report.load(place / "e é.json").checkpoint == (place / "q é").expanduser().resolve()
    assert {"study.db", "checkpoint"} < {path.name for path in job.expanduser().iterdir()}
    assert len(list(place.expanduser().iterdir())) == 7
    assert {path.name for path in tmp_path.iterdir()} == {"home", "words.txt"}


def test_a_hub_cache_of_links_gives_a_checkpoint_of_real_files(llama, tmp_path):
    sharded, cache = tiny.sharded(llama, tmp_path / "sharded"), tmp_path / "models--someone--model"
    snapshot = cache / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    (cache / "blobs").mkdir()
    for number, file in enumerate(sharded.iterdir()):
        shutil.copy(file, cache / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    recipe = {"bits": 4, "group_size": 32, "extra_config": {}}
    linked, plain = (wb.quantize(model, recipe, tmp_path / f"out-{model.name}").path for model in (snapshot, llama))
    assert not any(file.is_symlink() for file in linked.iterdir())
    for file in ("model.safetensors", "tokenizer.json", "config.json"):
        assert (linked / file).read_bytes() == (plain / file).read_bytes()
    with pytest.raises(wb.WorkbenchError, match=r"such as .*abc123"):
        wb.inspect(cache)


def test_shards_without_an_index_and_a_config_saved_on_windows(llama, tmp_path):
    folder = tiny.sharded(llama, tmp_path / "model")
    (folder / "model.safetensors.index.json").unlink()
    (folder / "._part-0.safetensors").write_bytes(b"left by macOS")
    (folder / "config.json").write_text(json.dumps(tiny.config_of(llama), indent=1), "utf-16", newline="\r\n")
    assert wb.inspect(folder).sizes == wb.inspect(llama).sizes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_whose_config_was_saved_on_windows_can_be_run(llama, sens, tmp_path, encoding):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.config_of(llama), indent=1), encoding, newline="\r\n")
    found = wb.analyze(folder, tiny.TEXT, samples=8, seq_len=32, cache=False)
    assert found.to_frame().drop(columns="model").equals(sens.to_frame().drop(columns="model"))


@pytest.mark.parametrize("name", ["W4A16_MIXED", " w4a16-Mixed "])
def test_presets_in_any_letter_case(name):
    assert wb.Recipe.load(name) == wb.Recipe.load("w4a16_mixed")


def test_our_recipe_with_nulls_strings_and_capitals():
    opening = {"format": "workbench-recipe", "format_version": 1}
    clean = {"target": "compressed-tensors", "rounding": "gptq", "bits": 4, "fuse": False, "tensor_parallel": 2}
    typed = {"target": "Compressed_Tensors", "rounding": "GPTQ", "bits": "4", "fuse": "false", "tensor_parallel": 2.0}
    empty = dict.fromkeys(("extra_config", "provenance", "context", "block_name_to_quantize", "group_size"))
    assert wb.Recipe.load(opening | typed | empty | {"format_version": "1"}) == wb.Recipe.load(opening | clean)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("4,5\u00a0GB", "4.5GB"),
        ("4.5 gigabytes", "4.5GB"),
        ("4 500 000 000", "4.5GB"),
        ("4.500.000.000 bytes", "4.5GB"),
        ("1.234,5 MB", "1234.5MB"),
        ("4Gi", "4GiB"),
        ("4-bit", "4bpw"),
        ("4,5 bits per weight", "4.5bpw"),
        ("30 %", "30%"),
    ],
)
def test_budgets_in_other_spellings(typed, clean):
    assert parse_budget(typed) == parse_budget(clean)
