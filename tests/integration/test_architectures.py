"""Every family goes from analysis to a checkpoint that the real loader reads rightly."""

import pytest
import torch
import transformers

import workbench as wb
from tests.support import real_loader, tiny
from workbench.text.sequences import Sequences

FAMILIES = [family for family in tiny.FAMILIES if family not in ("deep", "many_experts")]
pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


@pytest.fixture(scope="module")
def reports(models, tmp_path_factory):
    root, found = tmp_path_factory.mktemp("runs"), {}

    def get(family):
        if family not in found:
            options = {"text": tiny.TEXT, "samples": 8, "seq_len": 32, "trials": 2, "bits": (3, 4, 5, 6, 8, 16)}
            options["pins"] = {"layers.1.self_attn.o_proj": 16, "lm_head": 8} if family == "llama" else None
            found[family] = wb.run(
                models(family), {"odd": "14bpw", "llama": "7bpw"}.get(family, "5.4bpw"), out=root / family, **options
            )
        return found[family]

    return get


@pytest.fixture(scope="module")
def loaded(models, reports):
    results = real_loader.in_subprocess(*((models(family), reports(family).checkpoint) for family in FAMILIES))
    return dict(zip(FAMILIES, results, strict=True))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt2"])
def test_passes_in_bfloat16_as_on_cuda_give_the_kl_of_float32(models, family, monkeypatch):
    def search(dtype):
        monkeypatch.setenv("WORKBENCH_DTYPE", dtype)
        wb.analyze(models(family), samples=2, seq_len=16)  # The model's own text, which differs by precision.
        return wb.search(wb.analyze(models(family), tiny.TEXT, 16, 32), "3.7bpw", bits=(3, 4), trials=1)

    wide, narrow = search("float32"), search("bfloat16")
    assert narrow.measured_kl != wide.measured_kl
    assert narrow.measured_kl == pytest.approx(wide.measured_kl, rel=0.3)
    assert narrow.predicted_kl == pytest.approx(wide.predicted_kl, rel=0.3)


@pytest.mark.parametrize("family", FAMILIES)
def test_our_runner_gives_the_logits_of_transformers(models, family):
    sees = "vision_config" in tiny.config_of(models(family))
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    expected = auto.from_pretrained(models(family), dtype=torch.float32)(input_ids=real_loader.TOKENS).logits
    runner = tiny.opened(models(family)).runner
    (batch,) = runner.finish(Sequences(real_loader.TOKENS.numpy(), ("text",)))
    torch.testing.assert_close(runner.logits(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_predicted_bytes_are_written_bytes(reports, family):
    report = reports(family)
    facts = report.recipe.provenance
    assert tiny.written_bytes(report.checkpoint) == facts["bytes"] <= facts["budget_bytes"]
    assert wb.check(report.checkpoint).ok
    assert 1 / 3 < report.kl / facts["measured_kl"] < 3  # On so little other text, one flipped router counts.


@pytest.mark.parametrize("family", FAMILIES)
def test_the_real_loader_gives_the_right_logits(loaded, family):
    result = loaded[family]
    assert result["complaints"] == []
    assert result["error"] < 0.02
    assert result["error"] < result["error_from_source"] / 4


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_towers_keep_their_names_and_bytes(models, reports, family):
    source, written = tiny.tensors_of(models(family)), tiny.tensors_of(reports(family).checkpoint)
    tower = [name for name in source if any(word in name for word in ("vision", "connector", "projector"))]
    assert len(tower) > 10
    assert all(torch.equal(source[name], written[name]) for name in tower)
