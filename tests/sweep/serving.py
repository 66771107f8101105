"""Loading what the sweep wrote by default in vLLM's Python code, if vLLM has code of its own for the model.

A tiny model often fails there with an error, for its shapes or for a kernel that has no stand-in. That misleads
nobody. A fault is a checkpoint that loads and is wrong where its 16-bit source is right.
"""

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support import tiny, vllm_loader
from tests.support.vllm_loader import LOGIT_LIMIT, Job

TARGETS = ("autoround", "compressed-tensors")
CAPABILITY = 8.0


def judged(outcomes, root):
    """Return the outcomes with what vLLM made of each checkpoint: "right", "loads", "raises", or a fault."""
    registry = next(vllm_loader.ROOT.glob(".venv-vllm/lib/*/site-packages/vllm/model_executor/models/registry.py"))
    written = [
        root / name / target
        for name, outcome in outcomes.items()
        for target in TARGETS
        if "kl" in outcome.get(target, ())
        and not outcome[target]["runtime"]
        and f'"{tiny.config_of(root / name / target)["architectures"][0]}"' in registry.read_text()
    ]
    reports = _reports({folder: _job(folder, folder, "expected") for folder in written}, root)
    doubted = [folder for folder, report in reports.items() if _skipped(report) or _is_off(report)]
    sources = _reports({x.parent: _job(x.with_name("source"), x, "original") for x in doubted}, root)
    found = {name: dict(outcome) for name, outcome in outcomes.items()}
    for folder, report in reports.items():
        verdict, own = _verdict(report, sources.get(folder.parent, {})), found[folder.parent.name]
        own[folder.name] = verdict if "fault" in verdict else own[folder.name] | verdict
    return found


def _job(folder, checkpoint, logits):
    saved, expected = np.load(f"{checkpoint}.npz"), folder.with_name(f"{folder.name}.expected.safetensors")
    save_file({"tokens": torch.tensor(saved["tokens"][0]).long(), "logits": torch.tensor(saved[logits][0])}, expected)
    return Job(folder, 1, expected)


def _reports(jobs, root):
    reports = vllm_loader.rehearse(list(jobs.values()), [CAPABILITY], root)[CAPABILITY] if jobs else []
    return dict(zip(jobs, reports, strict=True))


def _skipped(report):
    """Return the modules that lack a parameter. A packed layer's parameters have other names than the source's."""
    return {name.rpartition(".")[0] for name in report.get("unloaded", ())}


def _is_off(report, limit=2 * LOGIT_LIMIT):
    return not report.get("logit_error", 0) < limit


def _verdict(report, source):
    if "unloaded" not in report:
        return {"vllm": "raises"}
    if skipped := sorted(_skipped(report) - _skipped(source)):
        return {"fault": f"vLLM never loads {skipped[0]}"}
    if _is_off(report) and "logit_error" in source and not _is_off(source, LOGIT_LIMIT):
        return {"fault": f"its logits in vLLM are off by {report['logit_error']:.3f}"}
    return {"vllm": "right" if "logit_error" in report and not _is_off(report) else "loads"}
