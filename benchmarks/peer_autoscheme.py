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
from collections import Counter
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
    parser.add_argument("--sequences", type=Path, required=True, help="JSON list of calibration texts")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--bits", default="4,8")
    parser.add_argument("--group-sizes", default="64")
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
        print(Counter((entry["bits"], entry.get("group_size")) for entry in layer_config.values()), flush=True)
        if args.out is None:
            raise ScoringDoneError
        return layer_config

    GenScheme.get_layer_config = timed_score
    samples = len(json.loads(args.sequences.read_text(encoding="utf-8")))
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    widths, groups = ([int(word) for word in words.split(",")] for words in (args.bits, args.group_sizes))
    menu = [QuantizationScheme(bits=bits, group_size=size, sym=True) for bits in widths if bits < 16 for size in groups]
    scheme = AutoScheme(
        avg_bits=args.bpw,
        options=[*menu, *["BF16"] * (16 in widths)],
        shared_layers=[["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]],
        nsamples=min(samples, 16),  # Its own default for scoring. Rounding sees them all.
        seqlen=args.seq_len,
        dataset=str(args.sequences),
        low_gpu_mem_usage=False,  # Its faster setting: no recomputation in the backward pass.
    )
    with contextlib.suppress(ScoringDoneError):
        tuner = AutoRound(
            model,
            AutoTokenizer.from_pretrained(args.model),
            scheme=scheme,
            dataset=str(args.sequences),
            nsamples=samples,
            seqlen=args.seq_len,
            batch_size=4,
            amp=False,
            enable_torch_compile=False,
            **ROUNDINGS[args.rounding],
        )
        tuner.quantize()
        # Groups that do not divide a layer's width are padded, and only auto-round itself decodes those.
        model.save_pretrained(args.out / "decoded")
        tuner.save_quantized(str(args.out / "packed"), format="auto_round")
    result["seconds"] = time.perf_counter() - start
    result["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result["threads"] = torch.get_num_threads()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
