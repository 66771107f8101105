"""Run AutoRound's AutoScheme in this process and print its timings as one JSON line.

auto-round patches transformers when imported, so other benchmarks start this file as a subprocess.
"""

import argparse
import contextlib
import json
import os
import resource
import tempfile
import time
from pathlib import Path

ROUNDINGS = {
    "plain": {"iters": 0, "disable_opt_rtn": True},
    "optimised": {"iters": 0, "disable_opt_rtn": False},
    "tuned": {"iters": 200},
}


class ScoringDoneError(Exception):
    """Ends the run once the layers are scored."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--windows", type=Path, required=True, help="JSON list of calibration texts")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--bits", default="4,8")
    parser.add_argument("--bpw", type=float, default=5.31)
    parser.add_argument("--rounding", choices=ROUNDINGS, default="plain")
    parser.add_argument("--out", type=Path, help="without it, stop after scoring")
    args = parser.parse_args()

    # A fresh score cache, so that the time is never that of a cache hit.
    os.environ["AR_AUTO_SCHEME_CACHE"] = tempfile.mkdtemp()
    import torch
    from auto_round import AutoRound, AutoScheme
    from auto_round.auto_scheme.gen_auto_scheme import GenScheme
    from auto_round.schemes import QuantizationScheme
    from transformers import AutoModelForCausalLM, AutoTokenizer

    result: dict[str, float] = {}
    score = GenScheme.get_layer_config

    def timed_score(self: GenScheme) -> dict:
        began = time.perf_counter()
        layer_config = score(self)
        result["scoring_seconds"] = time.perf_counter() - began
        if args.out is None:
            raise ScoringDoneError
        return layer_config

    GenScheme.get_layer_config = timed_score
    samples = len(json.loads(args.windows.read_text(encoding="utf-8")))
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    scheme = AutoScheme(
        avg_bits=args.bpw,
        options=[QuantizationScheme(bits=int(b), group_size=64, sym=True) for b in args.bits.split(",")],
        shared_layers=[["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]],
        nsamples=min(samples, 16),
        seqlen=args.seq_len,
        dataset=str(args.windows),
        low_gpu_mem_usage=False,  # Its faster setting: no recomputation in the backward pass.
    )
    with contextlib.suppress(ScoringDoneError):
        AutoRound(
            model,
            AutoTokenizer.from_pretrained(args.model),
            scheme=scheme,
            dataset=str(args.windows),
            nsamples=samples,
            seqlen=args.seq_len,
            batch_size=4,
            amp=False,
            enable_torch_compile=False,
            **ROUNDINGS[args.rounding],
        ).quantize_and_save(str(args.out or tempfile.mkdtemp()), format="auto_round")
    result["seconds"] = time.perf_counter() - start
    result["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result["threads"] = torch.get_num_threads()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
