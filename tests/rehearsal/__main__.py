"""python -m tests.rehearsal CAPABILITY JOBS REPORTS

CAPABILITY is 80 for 8.0. JOBS is a JSON list of objects with a `checkpoint`, its number of `gpus`, and the path of what
is `expected`: a safetensors file with `tokens`, `logits` and a matrix under each layer's name. Without that file the
checkpoint is only loaded, and without `tokens` it is not run. With `draft`, its multi-token predictor takes its place.
`options` are those of a serve line, and the file's `cache` has the scales [blocks, 2] that they should lead to.
REPORTS gets a line of JSON for each job.
"""

import contextlib
import gc
import importlib
import json
import logging
import multiprocessing
import sys
import traceback
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.rehearsal.machine import pretend_gpu
from tests.rehearsal.serving import load, logits_of
from tests.rehearsal.weights import absorbed_errors, kernel_of, layers_of, relative, weight_errors, wrong_caches

SECONDS_A_JOB = 300


def is_unloaded(name, parameter):
    """Still the NaN that stands for stale memory, or a scale that some methods start at zero."""
    if not parameter.is_floating_point() or not parameter.numel():
        return False
    return bool(parameter.float().isnan().any() or ("scale" in name and not parameter.float().any()))


def findings(checkpoint, gpus, expected=None, draft=False, options=""):
    """Yields parts of the report, so that a failure keeps those before it."""
    from vllm.config import set_current_vllm_config

    ranks = [load(checkpoint, gpus, rank, draft, options) for rank in range(gpus)]
    config, model = ranks[0]
    yield {"kernels": sorted(set(map(kernel_of, layers_of(model).values())))}
    yield {"unloaded": [name for name, parameter in model.named_parameters() if is_unloaded(name, parameter)]}
    if expected is None:
        return
    wanted, dtype = load_file(expected), config.model_config.dtype
    if (cache := wanted.pop("cache", None)) is not None:
        yield {"wrong_caches": wrong_caches(model, cache)}
    if "tokens" in wanted:
        logits = logits_of(ranks, wanted.pop("tokens"))
        # Of the median token, since bfloat16 noise can flip one token's experts.
        yield {"logit_error": float(relative(logits, wanted.pop("logits"), -1).median())}
    with set_current_vllm_config(config):
        errors = absorbed_errors(model, dtype) | (weight_errors(model, dtype, wanted) if gpus == 1 and wanted else {})
    yield {"weight_errors": errors}


@torch.no_grad()
def rehearse(job):
    """The report, and the modules that this imported, in the order in which it asked for them."""
    report, asked = {}, []
    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=lambda name, *_: asked.append(name)))
    try:
        for part in findings(**job):
            report |= part
    except Exception as error:
        report |= {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    return report, [name for name in asked if name in sys.modules]


def main():
    capability, jobs, reports = sys.argv[1:]
    logging.basicConfig(level=logging.ERROR)
    torch.set_num_threads(1)  # A forked child has none of its parent's threads.
    gc.disable()
    pretend_gpu(int(capability))
    with Path(reports).open("w") as lines:
        for job in json.loads(Path(jobs).read_text()):
            # A child for each job, so that none sees what another left in vLLM's globals.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    report, modules = pool.apply_async(rehearse, [job]).get(SECONDS_A_JOB)
                except multiprocessing.TimeoutError:
                    report, modules = {"error": "the process died or ran out of time"}, []
            print(json.dumps(report), file=lines, flush=True)
            for name in modules:  # Importing takes far longer than loading, so later children inherit it.
                with contextlib.suppress(ImportError, OSError):  # Parts of compiled packages that vLLM tried.
                    importlib.import_module(name)


main()
