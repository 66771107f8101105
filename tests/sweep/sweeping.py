"""Running the product and the judges over many types, and comparing what they give."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

TARGETS = ("autoround", "compressed-tensors", "mlx", "gguf")
ROOT = Path(__file__).parents[2]
SECONDS = 300  # For one type.
KL_TOLERANCE = 0.1  # Loaders unpack some weights to bfloat16, which flips an expert for a few of the 128 tokens.


def sweep(types, root, targets=TARGETS):
    """For each type, by target, one of {"kl", "loader_kl"}, {"refused"} and {"fault"}; or {"unbuilt"}."""
    _in_forks(types, root, targets)
    outcomes = {name: _outcome(root / name, targets) for name in types}
    for target in targets:
        written = [name for name, outcome in outcomes.items() if "kl" in outcome.get(target, ())]
        python = ROOT / ".venv-mlx/bin/python" if target == "mlx" else sys.executable
        command = [python, "-m", "tests.sweep.judge", target, *(root.resolve() / name / target for name in written)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
        assert done.returncode == 0, done.stderr[-3000:]
        for name in written:
            outcomes[name][target] = _verdict(root / name / target, outcomes[name][target])
    return outcomes


def _in_forks(types, root, targets):
    """A process for each type, so that one that dies or hangs takes no other with it."""
    import transformers

    from tests.sweep import converting, product

    converting.fork_the_converter()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ |= {"WORKBENCH_CACHE": str(root / "cache"), "WORKBENCH_PROGRESS": "0"}
    with tempfile.TemporaryDirectory() as scratch:  # Imports all that the forks will need.
        product.run("qwen3_moe", Path(scratch), targets[:1])
    gc.freeze()  # Else each fork's collector walks, and so copies, all that was imported.
    for name in types:
        shutil.rmtree(root / name, ignore_errors=True)
        (root / name).mkdir(parents=True)
        if os.fork() == 0:
            signal.alarm(SECONDS)
            torch.set_num_threads(1)  # Makes its thread pool again, before other threads race to.
            os.environ["WORKBENCH_CACHE"] = str(root / name / "cache")
            try:
                product.run(name, root / name, targets)
            finally:
                os._exit(0)
        os.wait()


def _outcome(folder, targets):
    if (folder / "outcome.json").exists():
        return json.loads((folder / "outcome.json").read_text())
    died = "the process died or ran out of time"
    return {target: {"fault": died} for target in targets} if (folder / "source").exists() else {"unbuilt": died}


def _verdict(checkpoint, outcome):
    kl = outcome["kl"]
    if not (loaded := Path(f"{checkpoint}.loaded.npy")).exists():
        error = Path(f"{checkpoint}.error.json")
        return {"fault": f"does not load: {json.loads(error.read_text()) if error.exists() else 'the loader died'}"}
    logits, saved = torch.tensor(np.load(loaded)), np.load(f"{checkpoint}.npz")
    # llama.cpp's converter may leave out the last rows of a head, which no token names.
    original, expected = (torch.tensor(saved[name])[..., : logits.shape[-1]] for name in ("original", "expected"))
    log_p, log_q = (x.double().log_softmax(-1) for x in (original, logits))
    loader_kl = float((log_p.exp() * (log_p - log_q)).where(log_p.isfinite(), 0).sum(-1).mean())
    finite = original.isfinite() & (original > -1e30)
    error, moved = (float((logits - x).where(finite, 0).norm(dim=-1).median()) for x in (expected, original))
    if not (error < moved / 4 and abs(loader_kl - kl) <= KL_TOLERANCE * kl):
        figures = (
            f"our KL is {kl:.3g} and the loader's {loader_kl:.3g}; logits are {error / moved:.2f} as far from ours"
        )
        return {"fault": f"loads wrongly: {figures} as from the source's"}
    return outcome | {"loader_kl": loader_kl}
