"""The code that runs only on CUDA, on real data, under the strict stand-in for a device."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import workbench as wb
from tests.support import gguf_models, tiny
from tests.support.strict_device import strict_cuda
from workbench.model.memory import Planner
from workbench.model.replay import ActivationStore
from workbench.model.runner import Runner
from workbench.runtime.cache import Cache
from workbench.runtime.devices import is_out_of_memory
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import TYPES
from workbench.sensitivity.probe import CAP, capped

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
LITTLE = {"samples": 4, "seq_len": 16}


@pytest.mark.parametrize(
    ("family", "target"), [("llama", "autoround"), ("qwen3_moe", "compressed-tensors"), ("llama", "gguf")]
)
def test_a_default_run_decodes_and_widens_no_weights_on_the_host(tmp_path, monkeypatch, family, target):
    build = gguf_models.build if target == "gguf" else tiny.build
    model = build(family, tmp_path / "model", num_hidden_layers=1)
    monkeypatch.delenv("WORKBENCH_DTYPE")
    with strict_cuda() as gpu:
        report = wb.run(model, "7bpw", out=tmp_path / "run", target=target, device="cuda", **LITTLE)
    assert report.conditions.device.startswith("cuda") and not gpu.across_streams
    assert not gpu.made_on_host

    monkeypatch.setenv("WORKBENCH_DTYPE", "float32")
    analysis = tmp_path / "run" / "sensitivity.npz"
    on_cpu = wb.evaluate(model, report.checkpoint, sensitivity=analysis, baselines=False, device="cpu")
    assert report.kl == pytest.approx(on_cpu.kl, rel=1e-3)


@pytest.mark.filterwarnings("error:The compiled kernels")
def test_codebook_types_are_corrected_tuned_and_decoded_on_the_device(tmp_path, monkeypatch):
    model = gguf_models.build("llama", tmp_path / "model", num_hidden_layers=1)
    monkeypatch.delenv("WORKBENCH_DTYPE")
    recipe = gguf_models.SIXTEEN | {"extra_config": {"mlp.up_proj": TYPES["iq3_xxs"].scheme.to_json()}}
    measuring = {"text": tiny.OTHER_TEXT, "baselines": False, **LITTLE}
    with strict_cuda() as gpu:
        written = wb.quantize(
            model, recipe, tmp_path / "out", rounding="tuned", text=tiny.TEXT, device="cuda", **LITTLE
        )
        report = wb.evaluate(model, written, device="cuda", **measuring)
    assert not gpu.across_streams and not gpu.made_on_host
    assert 0 < report.kl == pytest.approx(wb.evaluate(model, written, device="cpu", **measuring).kl, rel=1e-2)


def test_attention_takes_neither_cudnn_nor_the_kernel_that_holds_all_scores(tmp_path, monkeypatch):
    """With that kernel, the scores of 8,192 tokens would take more than the plan allows for all of a pass."""
    model, calls = tiny.build("llama", tmp_path / "model", num_hidden_layers=1, max_position_embeddings=8192), set()

    def watched(query, key, *rest, **options):
        calls.add((query.shape[2], key.shape[1] == query.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        return scaled_dot_product_attention(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with strict_cuda() as gpu:
        wb.evaluate(model, "w4a16", tiny.TEXT * 2 + tiny.OTHER_TEXT * 9, samples=2, seq_len=8192, baselines=False)
        planner = Planner(wb.inspect(model).layout, Runtime.of("cuda").hardware(), 8192)
    assert (8192, True, False) in calls and {call[1:] for call in calls} == {(True, False)}
    assert gpu.peak < planner.peaks(planner.plan()).measuring
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "message",
    [
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_memory_that_runs_out_outside_torchs_pool_is_recovered_from(llama, monkeypatch, message):
    plans, start = [], Runner.start

    def failing_once(runner, sequences):
        plans.append(runner.plan)
        if len(plans) == 1:
            raise RuntimeError(message)
        return start(runner, sequences)

    monkeypatch.setattr(Runner, "start", failing_once)
    assert len(wb.analyze(llama, tiny.TEXT, cache=False, **LITTLE).to_frame())
    assert plans[-1].batch_tokens < plans[0].batch_tokens
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_a_gigabyte_is_left_outside_the_pool_and_pinned_blocks_count_whole(tmp_path):
    with strict_cuda(24e9):
        assert Runtime.of("cuda").hardware().free == 23e9
        store = ActivationStore(0, 5000, Cache(tmp_path, 1))
        kept = [store.put(torch.ones(300, device="cuda")) for _ in range(3)]
        assert (store.host_bytes, store.file_bytes) == (2 * 2048, 1200)
        assert all(float(own.get().sum()) == 300 for own in kept)
        store.close()


def test_a_model_that_fits_only_in_bfloat16_gets_one_trial(tmp_path, monkeypatch):
    model, hardware = tiny.build("llama", tmp_path / "model"), Planner.plan
    monkeypatch.delenv("WORKBENCH_DTYPE")
    monkeypatch.setattr("workbench.searching.trials._AS_PREDICTED", 0)

    def plan(planner):
        streamed = planner.hardware.number_bytes == 4
        return hardware(planner)._replace(streamed=streamed, recomputes=streamed)

    monkeypatch.setattr(Planner, "plan", plan)
    with strict_cuda():
        found = wb.search(wb.analyze(model, tiny.TEXT, **LITTLE), "6bpw", rounding="rtn")
    assert len(found.study.trials) == 1


def test_gradients_are_capped_by_the_median_of_the_places_that_count():
    gradient = torch.tensor([1.0, 2, 3, 1000, 0, 0, 0]).view(1, -1, 1)
    counted = gradient[..., 0] > 0
    assert capped(gradient, counted)[0, :, 0].tolist() == pytest.approx([1, 2, 3, 2 * CAP**0.5, 0, 0, 0])
    assert capped(gradient[:, :4])[0, 3, 0] == pytest.approx(2 * CAP**0.5)
