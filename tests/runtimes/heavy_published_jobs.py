"""The five published jobs in vLLM's own Python code and in mlx-lm. GPU kernels are replaced by stand-ins."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import workbench as wb
from tests import ROOT
from tests.support import published, tiny, vllm_loader
from tests.support.environments import run
from tests.support.real_loader import TOKENS
from tests.support.vllm_loader import LOGIT_LIMIT, WEIGHT_LIMIT, Job

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

CAPABILITIES, OTHER_TARGETS = (8.0, 9.0), ("compressed-tensors", "modelopt")
OWN = {"format": "workbench-recipe", "format_version": 1}


@torch.no_grad()
def logits_of(folder, auto=transformers.AutoModelForCausalLM):
    model, complaints = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(complaints.values())
    return model(input_ids=TOKENS).logits[0]


def expected(path, tensors, pattern, logits=None):
    """The Linears whose names match, for the rehearsal."""
    wanted = {
        n.removesuffix(".weight"): x.float().clone()
        for n, x in tensors.items()
        if re.search(pattern, n) and x.ndim == 2
    }
    assert wanted
    save_file(
        {n: x.contiguous() for n, x in wanted.items()}
        | ({} if logits is None else {"tokens": TOKENS[0], "logits": logits}),
        path,
    )
    return path


def mimo_jobs(folder):
    source, values = published.mimo(folder / "source")
    out = wb.quantize(source, "w4a16_mixed", folder / "out").path
    written, linears = published.autoround_values(out)[0], r"^model\.layers.*_proj|lm_head"
    meant = expected(folder / "meant", written, linears, logits_of(published.mimo_as_flash(written, folder / "a")))
    yield from ((f"MiMo on {gpus}", Job(out, gpus, meant)) for gpus in (1, 2))
    yield "MiMo's predictor", Job(out, 1, expected(folder / "predictor", written, r"mtp.*_proj"), draft=True)
    for target in OTHER_TARGETS:
        out = wb.quantize(source, "w4a16", folder / target, target=target).path
        yield f"MiMo's predictor as {target}", Job(out, 1, folder / "predictor", draft=True)
    logits = logits_of(published.mimo_as_flash(values, folder / "b"))
    yield "MiMo in FP8", Job(source, 2, expected(folder / "fp8", values, linears, logits))


def deepseek_jobs(folder):
    source, _ = published.deepseek(folder / "source")
    out = wb.quantize(source, "w4a16", folder / "out").path
    written = published.autoround_values(out)[0]
    yield "DeepSeek on 1", Job(out, 1, expected(folder / "meant", written, r"layers\.[01]\..*(_proj|\.w[qk])|lm_head"))
    yield "DeepSeek on 2", Job(out, 2)
    inside = {re.sub(r"(?=self_attn|mlp)", "mtp_block.", name): x for name, x in written.items()}
    yield (
        "DeepSeek's predictor",
        Job(out, 1, expected(folder / "mtp", inside, r"\.2\.mtp.*(_proj|\.w[qk])"), draft=True),
    )
    for target in OTHER_TARGETS:
        out = wb.quantize(source, "w4a16", folder / target, target=target).path
        yield f"DeepSeek's predictor as {target}", Job(out, 1, folder / "mtp", draft=True)


def muse_glimmer_jobs(folder):
    source = published.muse_glimmer(folder / "source")
    out = wb.quantize(source, published.muse_glimmer_config(), folder / "out").path
    written = published.autoround_values(out)[0]
    logits = logits_of(
        published.saved(folder / "a", written, tiny.config_of(source)), transformers.AutoModelForImageTextToText
    )
    written = {name.replace("self_attn.gate_proj", "self_attn.output_gate_proj"): x for name, x in written.items()}
    meant = expected(folder / "meant", written, r"language_model.*_proj|lm_head", logits)
    yield from ((f"Muse Glimmer on {gpus}", Job(out, gpus, meant)) for gpus in (1, 2))


def inkling_jobs(folder):
    source = published.inkling(folder / "source")
    out = wb.quantize(source, published.inkling_config(), folder / "out", text=tiny.TEXT, samples=4, seq_len=32).path
    written = tiny.tensors_of(out)
    wanted = {name.replace(".llm.", "."): x for name, x in written.items()}
    for at in ("model.llm.layers.2.mlp.experts", "model.llm.layers.3.mlp.experts"):
        stacks = (f"{at}.w13_weight", f"{at}.w2_weight")
        first, down = (published.nvfp4_stack(written, x) if f"{x}.scale" in written else written[x] for x in stacks)
        for role, stack in {"gate": first[:, 0::2], "up": first[:, 1::2], "down": down}.items():
            wanted |= {f"{at.replace('.llm.', '.')}.{n}.{role}_proj": matrix for n, matrix in enumerate(stack)}
    yield "Inkling on 1", Job(out, 1, expected(folder / "meant", wanted, r"^model\.layers.*(experts\.\d|attn\.w)"))
    yield "Inkling on 2", Job(out, 2)
    yield "Inkling's predictor", Job(out, 1, draft=True)
    recipe = {"target": "modelopt", "bits": 4, "extra_config": {"unembed": {"bits": 4}}}
    yield (
        "Inkling with attention and head",
        Job(wb.quantize(source, wb.Recipe.load(OWN | recipe), folder / "all").path, 1),
    )


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    makers = (mimo_jobs, deepseek_jobs, muse_glimmer_jobs, inkling_jobs)
    jobs = dict(pair for make in makers for pair in make(tmp_path_factory.mktemp(make.__name__)))
    found = vllm_loader.rehearse(list(jobs.values()), CAPABILITIES, tmp_path_factory.mktemp("vllm"))
    return {(name, c): (jobs[name], report) for c in CAPABILITIES for name, report in zip(jobs, found[c], strict=True)}


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    "name",
    [
        *(f"{model} on {gpus}" for model in ("MiMo", "DeepSeek", "Muse Glimmer", "Inkling") for gpus in (1, 2)),
        *("MiMo's predictor", "DeepSeek's predictor", "Inkling's predictor", "Inkling with attention and head"),
        *(f"{model}'s predictor as {target}" for model in ("MiMo", "DeepSeek") for target in OTHER_TARGETS),
    ],
)
def test_vllm_holds_the_weights_that_were_meant(reports, name, capability):
    job, report = reports[name, capability]
    assert "error" not in report, report["traceback"]
    assert report["unloaded"] == []
    if job.expected and job.gpus == 1:
        assert max(report["weight_errors"].values()) < WEIGHT_LIMIT, report["weight_errors"]
    if name.startswith(("MiMo ", "Muse")):  # Sparse attention and Inkling's kernels have no stand-ins.
        assert report["logit_error"] < LOGIT_LIMIT


def test_vllm_reads_mimos_fp8_chunks_as_we_do(reports):
    """At 8.0, where the kernel for FP8 in blocks has a stand-in."""
    assert reports["MiMo in FP8", 8.0][1]["logit_error"] < LOGIT_LIMIT


def test_mlx_lm_runs_mage_vl_as_its_map_says(tmp_path):
    source, text = published.mage_vl(tmp_path / "source")
    out = wb.quantize(source, published.mage_vl_config(source), tmp_path / "out").path
    np.save(tmp_path / "tokens.npy", TOKENS.numpy())
    assert run("mlx", "python", ROOT / "tests/support/mlx_loader.py", tmp_path / "tokens.npy", out) == ""
    logits = torch.tensor(np.load(Path(f"{out}.npy")))[0]
    decoded = published.saved(tmp_path / "decoded", published.mlx_values(out)[0], tiny.config_of(text))
    error, from_source = (float((logits - x).norm() / x.norm()) for x in map(logits_of, (decoded, text)))
    assert error < 1e-3 < from_source / 10
