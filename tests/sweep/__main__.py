"""`python -m tests.sweep [TYPE ...]` sweeps those types, or all, and exits with 1 on a fault.

Outcomes are kept in the folder. Once it has every type's, with --vllm, the table in docs/models.md is written again.
"""

import argparse
import json
import os
import sys
from pathlib import Path

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "AR_LOG_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",
}

from tests.sweep import serving, small, sweeping, table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("types", nargs="*", default=small.TYPES)
parser.add_argument("--folder", type=Path, default=Path("out/sweep"))
parser.add_argument("--targets", nargs="+", default=sweeping.TARGETS, choices=sweeping.TARGETS)
parser.add_argument("--vllm", action="store_true", help="Also load the checkpoints in vLLM, from .venv-vllm.")
options = parser.parse_args()

outcomes, faults = sweeping.sweep(options.types, options.folder, options.targets), 0
for name, outcome in (serving.judged(outcomes, options.folder.resolve()) if options.vllm else outcomes).items():
    (options.folder / name / "verdict.json").write_text(json.dumps(outcome))
    for target, own in outcome.items():
        if target != "unbuilt" and "fault" in own:
            faults += 1
            print(f"{name}, {target}: {own['fault']}")
kept = {file.parent.name: json.loads(file.read_text()) for file in options.folder.glob("*/verdict.json")}
whole = all("unbuilt" in outcome or len(outcome) == len(sweeping.TARGETS) for outcome in kept.values())
if options.vllm and whole and kept.keys() == set(small.TYPES):
    table.write(sweeping.ROOT / "docs" / "models.md", kept)
sys.exit(bool(faults))
