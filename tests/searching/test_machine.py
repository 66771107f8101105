"""A budget that is a machine: weights and KV cache share it, and a token reads only a part of the weights."""

import re

import pytest
import torch

import workbench as wb
from tests.support import real_loader, tiny
from workbench.checkpoint.attention import cache_bytes
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.model.machine import Machine
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.layer_map import LayerMap

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

CT, CONTEXT = "compressed-tensors", 512
BLOCK_CACHE = CONTEXT * 2 * 32 * 2  # Keys and values of one head of 32, at 16 bits.


def card(usable):
    """The memory of which vLLM leaves that many bytes."""
    return int((usable + 1_500_000_001) / 0.9)


def machine_for(sens, bpw):
    """With all of the cache at 16 bits, the weights get `bpw`."""
    weights = wb.search(sens, f"{bpw}bpw", target=CT, trials=0).size.bytes
    return {"gpu_memory": card(weights + sens.layout.blocks * BLOCK_CACHE), "context": CONTEXT}


@pytest.fixture(scope="module")
def deep(analyses):
    return analyses("deep")


@pytest.fixture(scope="module")
def shared(deep, models, tmp_path_factory):
    found = wb.search(deep, target=CT, trials=2, **machine_for(deep, 4.6))
    return found, wb.quantize(models("deep"), found.recipe, tmp_path_factory.mktemp("shared") / "out")


def test_the_cache_is_sized_as_transformers_fills_it(models):
    import transformers

    for family in ("llama", "qwen3_moe", "gpt2"):
        model = transformers.AutoModelForCausalLM.from_pretrained(models(family))
        held = model(real_loader.TOKENS, use_cache=True).past_key_values.layers
        expected = [2 * (block.keys.numel() + block.values.numel()) for block in held]
        assert cache_bytes(wb.inspect(models(family)).layout, real_loader.TOKENS.shape[1]) == expected


def test_weights_and_cache_fit_and_sharing_beats_both_plain_caches(shared, deep):
    found, written = shared
    fp8, machine = found.recipe.layer_map.context.fp8_cache, found.machine
    assert 0 < len(fp8) < 12
    assert tiny.written_bytes(written.path) + (12 - len(fp8) / 2) * BLOCK_CACHE <= machine.usable
    found = wb.search(deep, target=CT, trials=0, **machine_for(deep, 4.6))
    for blocks in ((), range(12)):
        plain = found.allocator.with_cache(blocks)
        assert found.predicted_kl < plain.predict(plain.solve(machine.weight_budget(deep.layout, blocks)))


def test_a_machine_with_room_keeps_all_at_16_bits(deep):
    found = wb.search(deep, target=CT, gpu_memory="24GB", context=CONTEXT, trials=0)
    assert (found.predicted_kl, found.serve) == (0, "vllm serve CHECKPOINT --max-model-len 512")


def test_the_serve_line_skips_the_other_blocks_in_the_result_the_report_and_the_card(shared, models):
    found, written = shared
    skipped = " ".join(str(b) for b in range(12) if b not in found.recipe.layer_map.context.fp8_cache)
    options = f"--max-model-len 512 --kv-cache-dtype fp8 --kv-cache-dtype-skip-layers {skipped}"
    assert found.serve == f"vllm serve CHECKPOINT {options}"
    assert written.serve == f"vllm serve {written.path} {options}"
    wb.model_card(report := wb.evaluate(models("deep"), written.path, baselines=False))
    assert options in repr(report)
    assert options in (written.path / "README.md").read_text()


def test_the_written_scales_are_those_that_the_search_measured_with(shared, deep, models):
    found, written = shared
    model = tiny.opened(models("deep"))
    weights, reference = CheckpointWeights(written.path, model), Reference(model.runner, deep.text["confirmation"])
    assert list(weights.cache) == found.recipe.layer_map.context.fp8_cache
    assert all(0 < scale < 1 for scales in weights.cache.values() for scale in scales)
    assert reference.compare(weights).kl.mean() == pytest.approx(found.measured_kl, rel=1e-3)
    assert wb.check(written.path).ok


@pytest.mark.parametrize("target", [CT, "autoround"])
def test_the_price_of_a_cache_is_what_evaluation_measures(shared, deep, models, tmp_path, target):
    layer_map = LayerMap(FULL, {"model.layers.11.self_attn.o_proj": Scheme(8, 32)})
    recipe = wb.Recipe(layer_map.with_context(fp8_cache=list(range(12))), target)
    path = wb.quantize(models("deep"), recipe, tmp_path / "out", sensitivity=shared[0].sensitivity).path
    report = wb.evaluate(models("deep"), path, sensitivity=shared[0].sensitivity, baselines=False)
    assert report.results[0].predicted_kl == pytest.approx(report.kl, rel=0.35)


def test_cache_rounding_is_that_of_torchs_own_fp8():
    from workbench.model.skeleton import in_fp8

    values = torch.randn(4000, generator=torch.Generator().manual_seed(0)) * 3
    assert torch.equal(in_fp8(values, 0.125), (values * 8).to(torch.float8_e4m3fn).float() / 8)
    assert in_fp8(torch.tensor([1e6]), 0.125) == 448 / 8


@pytest.mark.parametrize("target", [CT, "mlx"])
def test_a_context_that_cannot_fit_gives_the_longest_that_does(deep, target):
    asked = {"target": target, "gpu_memory": card(900_000), "trials": 0}
    with pytest.raises(wb.WorkbenchError, match="longest context that fits") as refused:
        wb.search(deep, context=10**6, **asked)
    longest = int(re.search(r"fits is (\d+) tokens", str(refused.value))[1])
    assert wb.search(deep, context=longest, **asked).size.bytes < 900_000
    with pytest.raises(wb.WorkbenchError, match=f"fits is {longest} tokens"):
        wb.search(deep, context=longest + 1, **asked)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"gpu_memory": "1GB"}, "No context fits"),
        ({"gpu_memory": "24GB", "context": 0}, "number of tokens"),
        ({"gpu_memory": "much"}, "--gpu-memory"),
        ({"budget": "6bpw", "context": 512}, "Give --gpu-memory too"),
        ({"budget": "6bpw", "gpu_memory": "24GB"}, "Give either"),
    ],
)
def test_a_bad_machine_is_refused(deep, asked, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.search(deep, trials=0, **asked)


def test_run_refuses_a_context_before_it_analyses(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.pipeline.analyze_as", None)
    with pytest.raises(wb.WorkbenchError, match="longest context that fits"):
        wb.run(llama, out=tmp_path / "run", gpu_memory="2GB", context=10**8)


def test_more_cards_hold_more():
    assert Machine("24GB", 1, 2).usable == 2 * Machine("24GB", 1).usable == 2 * 20_100_000_000


def test_the_explorer_opens_on_a_machine_and_keeps_its_cache(deep):
    machine = machine_for(deep, 4.6)
    found, explorer = wb.search(deep, target=CT, trials=0, **machine), wb.explore(deep, target=CT, **machine)
    assert explorer.recipe.layer_map == found.recipe.layer_map
    assert found.serve in explorer.solution.notes


def test_a_token_reads_its_own_experts_and_one_row_of_the_embedding(analyses, models, tmp_path):
    found = wb.search(analyses("many_experts"), "5bpw", rounding="rtn", trials=0)
    written = wb.quantize(models("many_experts"), found.recipe, tmp_path / "out")
    shares_read = {"experts.": 1 / 48, "embed_tokens": 1 / tiny.VOCABULARY, "norm": 0, "": 1}
    tensors = tiny.tensors_of(written.path).items()
    read = sum(x.nbytes * next(share for word, share in shares_read.items() if word in name) for name, x in tensors)
    assert found.bytes_per_token == written.bytes_per_token == pytest.approx(read, abs=1)
    assert found.bytes_per_token < found.size.bytes / 5


def test_a_study_of_bytes_read_spends_them_where_a_token_reads_little(analyses):
    sens = analyses("many_experts")
    plain = wb.search(sens, "6bpw", rounding="rtn", trials=0)
    study = wb.frontier(sens, against="read", budget=plain.budget, rounding="rtn", trials=4)
    frame = study.to_frame()
    assert [trial.values[0] for trial in study.study.trials] == list(frame.sort_values("trial")["bytes_per_token"])
    assert frame["bytes"].max() <= plain.budget
    limit = (frame["bytes_per_token"].min() + plain.bytes_per_token) // 2
    fitted = study.recipe(limit).fitted(sens.layout)
    assert study.allocator.space.sizer.read_per_token(fitted.assignment) <= limit < plain.bytes_per_token
    with pytest.raises(wb.WorkbenchError, match="a token reads at least"):
        study.recipe(100)
