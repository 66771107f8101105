"""Work that is cut off goes on where it stopped, and ranks share it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import optuna
import pytest

import workbench as wb
from tests.support import tiny
from tests.support.interrupting import W4, files_of, interrupt, two_ranks
from workbench.checkpoint.header import read_header
from workbench.searching.studies import open_storage
from workbench.sensitivity import gradients, probe
from workbench.sensitivity import probe as recorder
from workbench.writer import conversion, plan

SMALL = {"text": tiny.TEXT, "samples": 8, "seq_len": 32}
# The command line, in which the process dies without any clean-up at its tenth run of rows.
DYING = """
import itertools, os
from workbench import cli
from workbench.writer import conversion
calls, convert = itertools.count(), conversion._convert
def dying(*arguments):
    if next(calls) == 10 and os.environ.get("RANK", "1") == "1":
        os._exit(9)
    return convert(*arguments)
conversion._convert = dying
cli.main()
"""


@pytest.mark.parametrize("target", ["autoround", "mlx", "compressed-tensors", "modelopt"])
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_runs_of_rows_give_the_bytes_of_whole_tensors(models, analyses, tmp_path, monkeypatch, target):
    experts = "granitemoe" if target in ("autoround", "mlx") else "qwen3_moe"
    for family, rounding in ((experts, "gptq"), ("llama", "rtn")):
        recipe = wb.search(analyses(family), "7bpw", target=target, trials=0, rounding=rounding).recipe
        whole = wb.quantize(models(family), recipe, tmp_path / "whole").path
        with monkeypatch.context() as patch:
            patch.setattr(plan, "TASK_ELEMENTS", 32 * 64)
            patch.setattr("workbench.rounding.quantizer.chunk_rows", lambda *_: 5)
            assert files_of(wb.quantize(models(family), recipe, tmp_path / "cut").path) == files_of(whole)


def test_an_interrupted_conversion_keeps_only_what_is_sound(llama, tmp_path, monkeypatch):
    expected = files_of(wb.quantize(llama, W4, tmp_path / "plain").path)
    interrupt(monkeypatch, conversion, "_convert", 15)
    with pytest.raises(KeyboardInterrupt):
        wb.quantize(llama, W4, tmp_path / "out")
    draft = tmp_path / ".out.partial"
    assert not (tmp_path / "out").exists()
    assert not (draft / "config.json").exists()
    # As after a power cut: the journal has reached the disk, and some of the data has not.
    lost = next(t for t in read_header(draft, "model.safetensors") if t.name == "model.embed_tokens.weight")
    with (draft / "model.safetensors").open("r+b") as stream:
        stream.seek(lost.start)
        stream.write(bytes(64))
    with next(draft.glob(".work/*.log")).open("a") as journal:
        journal.write("17 4")
    with pytest.raises(wb.WorkbenchError, match="Add text"):  # A mistaken command loses nothing.
        wb.quantize(llama, W4, tmp_path / "out", rounding="gptq", text="Far too few words to calibrate on.")
    resumed = wb.quantize(llama, W4, tmp_path / "out")
    assert 0 < resumed.resumed_bytes < resumed.size.bytes
    assert files_of(resumed.path) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "plain"]


def test_two_runs_into_one_folder_do_not_mix(llama, tmp_path, monkeypatch):
    other = tiny.build("llama", tmp_path / "other", seed=1)
    interrupt(monkeypatch, conversion, "_convert", 15)
    with pytest.raises(KeyboardInterrupt):
        wb.quantize(llama, W4, tmp_path / "out")
    written = wb.quantize(other, W4, tmp_path / "out")
    assert written.resumed_bytes == 0
    assert files_of(written.path) == files_of(wb.quantize(other, W4, tmp_path / "plain").path)


@pytest.mark.parametrize(
    ("limit", "function", "calls"), [(None, (probe, "fisher_direction"), 8), ("1kB", (recorder, "capped"), 24)]
)
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_an_interrupted_analysis_resumes_to_the_same_scores(llama, monkeypatch, limit, function, calls):
    expected = wb.analyze(llama, **SMALL, cache=False, max_memory=limit).to_frame()
    monkeypatch.setattr(gradients, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(gradients, "_TIME_SHARE", float("inf"))
    made = interrupt(monkeypatch, *function, calls * 3 // 4 - 1)
    with pytest.raises(KeyboardInterrupt):
        wb.analyze(llama, **SMALL, cache=False, max_memory=limit)
    assert wb.analyze(llama, **SMALL, cache=False, max_memory=limit).to_frame().equals(expected)
    assert len(made) == calls + 1


def test_a_hub_model_is_fetched_a_shard_at_a_time(llama, tmp_path, monkeypatch):
    remote, cached, seen = tmp_path / "remote", tmp_path / "hub" / "commit", []
    tiny.sharded(llama, remote)
    cached.mkdir(parents=True)

    def download(name, file, revision=None, local_dir=None):
        local_dir = local_dir or cached
        local_dir.mkdir(parents=True, exist_ok=True)
        shutil.copy(remote / file, local_dir / file)
        seen.append(len(list(local_dir.glob("*.safetensors"))))
        return local_dir / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [path.name for path in remote.iterdir()])
    monkeypatch.setattr(
        "huggingface_hub.parse_safetensors_file_metadata",
        lambda _, file, revision: SimpleNamespace(tensors={t.name: t for t in read_header(remote, file)}),
    )
    written = wb.quantize("someone/model", W4, tmp_path / "out", drop_shards=True).path
    assert (max(seen), seen.count(1)) == (1, len(list(remote.glob("*.safetensors"))))
    assert not list(cached.glob("*.safetensors"))
    assert (
        files_of(written)["model.safetensors"]
        == files_of(wb.quantize(llama, W4, tmp_path / "a").path)["model.safetensors"]
    )


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_a_rerun_writes_the_bytes_of_a_plain_run(llama, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    (tmp_path / "config.json").write_text(json.dumps(W4))
    job = ("quantize", llama, "--recipe", tmp_path / "config.json", "--out", tmp_path / "out", "--json")
    assert two_ranks(tmp_path / "dying.py", *job).returncode != 0
    assert not (tmp_path / "out").exists()
    done = two_ranks("-m", "workbench", *job)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["resumed_bytes"] > 0
    assert files_of(tmp_path / "out") == files_of(wb.quantize(llama, tmp_path / "config.json", tmp_path / "plain").path)


@pytest.mark.slow
def test_two_ranks_share_an_analysis_and_a_search(models, tmp_path):
    model, file, journal = models("qwen3_moe"), tmp_path / "sensitivity.npz", tmp_path / "study.log"
    done = two_ranks("-m", "workbench", "analyze", model, "--samples", 20, "--seq-len", 16, "--no-cache", "--out", file)
    assert done.returncode == 0, done.stderr
    shared, alone = wb.Sensitivity.load(file), wb.analyze(model, samples=20, seq_len=16, cache=False)
    np.testing.assert_allclose(shared.to_frame()["kl"], alone.to_frame()["kl"], rtol=1e-3)
    assert shared.statistics.coverage == alone.statistics.coverage

    options = ("--budget", "6bpw", "--trials", 5, "--storage", journal, "--out", tmp_path / "recipe.json")
    done = two_ranks("-m", "workbench", "search", file, *options)
    assert done.returncode == 0, done.stderr
    trials = optuna.load_study(study_name=None, storage=open_storage(journal)).trials
    assert [trial.user_attrs["rank"] for trial in trials] == [0, 1, 0, 1, 0]
    facts = wb.Recipe.load(tmp_path / "recipe.json").provenance
    assert facts["trials"] == 5
    assert facts["measured_kl"] <= facts["knapsack_kl"]
