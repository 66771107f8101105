"""Runs checkpoints through tests/rehearsal, and judges its reports against the weights that we decode."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests import ROOT
from tests.support import real_loader
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.model import opened
from workbench.runtime.settings import Runtime

# Relative L2 errors.
WEIGHT_LIMIT = 0.01  # Scales that vLLM casts to bfloat16 cost about 0.002.
LOGIT_LIMIT = 0.05  # vLLM computes in bfloat16.
ROUNDED_LOGIT_LIMIT = 0.4  # With rounded inputs, noise flips roundings, and some GPUs do not round at all.


class Job(NamedTuple):
    checkpoint: Path
    gpus: int
    expected: Path | None = None  # Without it, the checkpoint is only loaded.
    draft: bool = False  # The multi-token predictor in place of the model.
    options: str = ""  # Of the serve line.


@torch.no_grad()
def save_expected(source, checkpoint, path):
    with opened(source, None, Runtime.of("cpu")) as model:
        weights = CheckpointWeights(checkpoint, model)
        layout, runner = weights.layout, model.matching(weights.layout).runner
        layers = [x for x in layout.layers if x.in_decoder or x.kind == "head" or x.name in weights.assignment]
        tensors = {layer.name: weights.layer(layer).float().contiguous() for layer in layers}
        if weights.cache:
            tensors["cache"] = torch.tensor([weights.cache.get(block, (0.0, 0.0)) for block in range(layout.blocks)])
        with runner.using(weights):
            logits = runner.whole()(input_ids=real_loader.TOKENS).logits[0].float()
    save_file(tensors | {"tokens": real_loader.TOKENS[0], "logits": logits}, path)
    return path


def rehearse(jobs, capabilities, folder):
    """For each capability, a report for each job."""
    (folder / "jobs.json").write_text(json.dumps([job._asdict() for job in jobs], default=str))

    def on(capability):
        reports = folder / f"reports-{capability}.jsonl"
        command = [ROOT / ".venv-vllm/bin/python", "-m", "tests.rehearsal", str(round(10 * capability))]
        command += [folder / "jobs.json", reports]
        environment = os.environ | {"VLLM_CACHE_ROOT": str(folder / f"cache-{capability}")}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-3000:]
        return [json.loads(line) for line in reports.read_text().splitlines()]

    with ThreadPoolExecutor(len(capabilities)) as threads:
        return dict(zip(capabilities, threads.map(on, capabilities), strict=True))


def fault(job, report):
    """What went wrong in a rehearsal; None if nothing did."""
    if "error" in report:
        return report["error"]
    if job.expected is None:  # Weight-only experts are given input scales, which nothing reads.
        return next((f"never loaded: {name}" for name in report["unloaded"] if "input_global_scale" not in name), None)
    for name, error in report["weight_errors"].items():
        if not error < WEIGHT_LIMIT:
            return f"wrong weights: {name} is off by {error:.3f}"
    if blocks := report.get("wrong_caches"):
        return f"wrong cache in blocks {blocks}"
    rounds_inputs = "wrong_caches" in report or "input_activations" in (job.checkpoint / "config.json").read_text()
    if not report["logit_error"] < (ROUNDED_LOGIT_LIMIT if rounds_inputs else LOGIT_LIMIT):
        return f"wrong logits: off by {report['logit_error']:.3f}"
    return None
