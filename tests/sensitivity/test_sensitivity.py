"""The probe, the table and the cache."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.model.memory import MemoryPlan
from workbench.model.sampling import Draw, generate_texts
from workbench.schemes.scheme import Scheme
from workbench.sensitivity import analysis
from workbench.sensitivity.probe import Signs, fisher_direction

SMALL = {"samples": 8, "seq_len": 32}


def test_the_direction_has_the_fisher_matrix_as_its_covariance():
    logits = torch.tensor([2.0, 0.5, 0.0, -1.0, 1.0])
    p = logits.softmax(0)
    v = fisher_direction(logits.expand(40_000, 5), signs := Signs(0), signs.offsets(range(4), 10_000))
    torch.testing.assert_close(v.T @ v / len(v), p.diag() - p.outer(p), atol=0.005, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_predictions_agree_with_direct_measurement(models, family, tmp_path):
    def unequal_experts(tensors):
        for name in (name for name in tensors if ".experts." in name and "down_proj" in name):
            tensors[name] *= 2 ** int(name.split(".")[5]) / 2

    sens = wb.analyze(
        tiny.altered(models(family), tmp_path / "model", unequal_experts), tiny.TEXT, samples=32, seq_len=32
    )
    # With experts, only the last block: before that, rounding also flips the choices of later routers.
    audit = sens.audit("layers.1.mlp.experts" if family == "qwen3_moe" else 21, bits=5, group_size=32)
    assert audit["predicted_kl"].corr(audit["measured_kl"], method="spearman") > 0.8
    assert audit["predicted_kl"].sum() == pytest.approx(audit["measured_kl"].sum(), rel=0.35)


@pytest.mark.parametrize(
    ("family", "layer"), [("llama", "lm_head"), ("llama", "embed_tokens"), ("tied", "embed_tokens")]
)
def test_heads_and_embeddings_are_predicted_too(models, family, layer):
    (row,) = wb.analyze(models(family), tiny.TEXT, samples=32, seq_len=32).audit(layer).itertuples()
    assert row.predicted_kl == pytest.approx(row.measured_kl, rel=0.4)


def test_the_table_has_errors_and_domains_and_survives_saving(llama, tmp_path):
    (tmp_path / "digits.txt").write_text(" ".join(map(str, range(900))))
    sens = wb.analyze(llama, [tiny.TEXT, tmp_path / "digits.txt"], **SMALL)
    frame = sens.to_frame()
    four, eight = (frame[frame["scheme"] == f"{bits}-bit g64"].set_index("layer") for bits in (4, 8))
    assert four["weight_error"].between(0.07, 0.12).all()
    assert (four["kl"] / eight["kl"]).between(100, 500).all()
    assert (four["kl_se"] / four["kl"]).between(0.001, 0.6).all()
    np.testing.assert_allclose((four["kl[text]"] + four["kl[digits]"]) / 2, four["kl"], rtol=1e-5)
    loaded = wb.Sensitivity.load(sens.save(tmp_path / "saved"))
    pd.testing.assert_frame_equal(loaded.to_frame(), frame)
    assert loaded.layout.layers == sens.layout.layers


def test_own_text_is_seeded_and_covers_four_domains(llama):
    first, again, other = (wb.analyze(llama, **SMALL, seed=seed, cache=False) for seed in (0, 0, 1))
    assert first.domains == ["prose", "chat", "code", "maths", "languages"]
    assert np.array_equal(first.text["calibration"].tokens, again.text["calibration"].tokens)
    assert not np.array_equal(first.text["calibration"].tokens, other.text["calibration"].tokens)
    assert first.text["calibration"].tokens[1, 0] == 0  # The chat template's first token.


def test_own_text_is_what_the_uncached_model_would_write(llama):
    model = tiny.opened(llama)
    runner = model.runner
    text = generate_texts(model, 32, [Draw(12, 0)])[0].tokens
    with torch.no_grad():
        cumulative = runner.whole()(input_ids=torch.tensor(text).long()).logits.softmax(-1).cumsum(-1)
    draws = torch.rand(12, 32, generator=torch.Generator().manual_seed(0))
    expected = torch.searchsorted(cumulative[:, 15:-1].contiguous(), draws[:, 16:, None].contiguous())[..., 0]
    assert (expected.numpy() == text[:, 16:]).mean() > 0.98
    runner.plan = runner.plan._replace(sampled_rows=8)
    assert (generate_texts(model, 32, [Draw(12, 0)])[0].tokens == text).mean() > 0.9


def test_batching_does_not_change_the_result(llama, monkeypatch):
    options = {"samples": 16, "seq_len": 32, "cache": False}
    together = wb.analyze(llama, tiny.TEXT, **options)
    monkeypatch.setattr("workbench.model.memory.largest_plan", lambda _: MemoryPlan(1, 1, 1, 1, 1))
    np.testing.assert_allclose(
        wb.analyze(llama, tiny.TEXT, **options).kl(Scheme(4, 64)), together.kl(Scheme(4, 64)), 1e-3
    )


def test_bfloat16_passes_agree_with_float32(llama, sens, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DTYPE", "bfloat16")
    narrow = wb.analyze(llama, tiny.TEXT, **SMALL)
    assert narrow.provenance["analysis"] != sens.provenance["analysis"]
    np.testing.assert_allclose(narrow.kl(Scheme(4, 64)), sens.kl(Scheme(4, 64)), 0.1)
    assert wb.search(narrow, "6bpw", trials=1).measured_kl > 0


def test_the_cache_goes_by_content(llama, sens, tmp_path, monkeypatch):
    runs, probe = [], analysis.probe
    monkeypatch.setattr(analysis, "probe", lambda *arguments, **_: runs.append(1) or probe(*arguments))
    moved = shutil.copytree(llama, tmp_path / "a" / "model")
    tuned = tiny.altered(llama, tmp_path / "b" / "model", lambda tensors: tensors["lm_head.weight"][-1].mul_(2))
    assert wb.analyze(moved, tiny.TEXT, **SMALL).location == str(moved)
    assert not runs
    wb.analyze(tuned, tiny.TEXT, **SMALL)
    wb.analyze(moved, tiny.TEXT[100:], **SMALL)
    assert len(runs) == 2
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.search(sens, "6bpw", model=tuned)


def test_unreached_experts_get_finite_scores_a_safe_rounding_and_a_warning(models, tmp_path):
    model = models("many_experts")
    with pytest.warns(wb.WorkbenchWarning, match=r"No calibration token reached model.layers.\d.mlp.experts"):
        sens = wb.analyze(model, tiny.TEXT, samples=2, seq_len=16)
    frame = sens.to_frame().query("role == 'expert_up' and scheme == '4-bit g64'")
    assert frame.groupby("block")["tokens"].sum().tolist() == [32, 32]
    assert np.isfinite(frame["kl"]).all()
    assert (frame["kl"] > 0).all()
    recipe = wb.search(sens, "5bpw", trials=1).recipe
    fitted, plain = (wb.quantize(model, recipe, tmp_path / r, rounding=r).path for r in ("gptq", "rtn"))
    name = frame.query("tokens == 0")["layer"].iloc[0] + ".qweight"
    assert torch.equal(tiny.tensors_of(fitted)[name], tiny.tensors_of(plain)[name])


def test_a_singular_matrix_falls_back_to_weighted_and_says_so(llama, tmp_path):
    silence = lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].zero_()  # noqa: E731
    model = tiny.altered(llama, tmp_path / "model", silence)
    config = {"bits": 4, "group_size": 64, "extra_config": {}}
    with pytest.warns(wb.WorkbenchWarning, match=r"model.layers.1.self_attn.o_proj.*: its matrix is singular"):
        checkpoint = wb.quantize(model, config, tmp_path / "out", rounding="gptq", text=tiny.TEXT, **SMALL)
    assert wb.evaluate(model, checkpoint, baselines=False).kl < 0.1


def test_a_models_own_code_is_not_run_unless_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = tiny.altered(llama, tmp_path / "model", model_type="homemade", auto_map=classes)
    (model / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'homemade'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(wb.WorkbenchError, match="--trust-remote-code"):
        wb.analyze(model, tiny.TEXT, **SMALL)
    assert not (tmp_path / "ran").exists()
    assert len(wb.analyze(model, tiny.TEXT, **SMALL, trust_remote_code=True).layers) == 23
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"seq_len": 4096}, "at most 512 tokens"), ({"samples": 0}, "at least 2"), ({"device": "tpu"}, "not available")],
)
def test_bad_settings_are_refused(llama, options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.analyze(llama, **options)


def test_damaged_and_pickled_sensitivity_files_are_refused(sens, tmp_path):
    (tmp_path / "cut.npz").write_bytes(sens.save(tmp_path / "whole.npz").read_bytes()[:5000])
    np.savez(tmp_path / "pickled.npz", description=np.array([{}], dtype=object))
    for file in ("cut.npz", "pickled.npz"):
        with pytest.raises(wb.WorkbenchError, match="damaged"):
            wb.Sensitivity.load(tmp_path / file)
