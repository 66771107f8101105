"""The forecast beside the measured peak of a whole `run` on the CPU, for two vocabularies and two sequence lengths.

The models are random, with the widths of a 135M model. Exits with 1 if a forecast is under its peak, or 20% over it.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import shapes
from shared import measure, parser

from workbench.util.console import Table

SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
CASES = [(vocabulary, length, None) for vocabulary in (32_000, 128_256) for length in (256, 2048)]
CASES += [(32_000, 2048, "1300MB")]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--blocks", type=int, default=6)
    given, rows, failed = options.parse_args(), [], False
    for vocabulary, length, limit in CASES:
        with tempfile.TemporaryDirectory() as name:
            config = shapes.config_of("Llama-8B", **SMALL, head_dim=64, vocab_size=vocabulary)
            model = shapes.drawn(Path(name, "model"), config | {"num_hidden_layers": given.blocks})
            (text := Path(name, "text.txt")).write_text(" ".join(np.random.default_rng(0).choice(shapes.WORDS, 20_000)))
            planned = ["--samples", max(2, 4096 // length), "--seq-len", length, "--device", "cpu"]
            planned += ["--max-memory", limit] * bool(limit)
            command, env = (sys.executable, "-m", "workbench"), {"WORKBENCH_CACHE": str(Path(name, "cache"))}
            job = json.loads(measure(*command, "inspect", model, *planned, "--json").output)["job"]
            work = ("--budget", "5.5bpw", "--text", text, "--trials", 1, "--out", Path(name, "out"))
            peak = measure(*command, "run", model, *planned, *work, env=env).peak_bytes
        forecast = max(size for stage, size in job["peak_bytes"].items() if stage != "sampling")
        failed |= not peak <= forecast <= 1.2 * peak
        sizes = f"{forecast / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{forecast / peak - 1:+.0%}"
        rows.append((vocabulary, length, limit or "-", job["mode"], *sizes))
        print(*rows[-1], file=sys.stderr, flush=True)
    print(Table(("vocabulary", "sequence", "limit", "plan", "forecast GB", "measured GB", "over"), rows))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
