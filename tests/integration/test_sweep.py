"""Today's architectures, from `inspect` to `evaluate`, with the logits and KL of the real loader."""

import json
import subprocess
import sys

import pytest

from tests.sweep import sweeping, table

WORKS, ALONE, STACKS = "works", "works: with `--runtime transformers`", "refused: experts are not replaced"
# For autoround, and for compressed-tensors.
EXPECTED = {
    "deepseek_v32": (WORKS, WORKS),
    "deepseek_v4": (ALONE, WORKS),
    "kimi_linear": (ALONE, ALONE),
    "gemma3n_text": (WORKS, WORKS),
    "gemma4_text": (WORKS, WORKS),
    "gemma4": (WORKS, STACKS),
    "qwen3_vl_moe": (WORKS, STACKS),
    "gpt_oss": (ALONE, STACKS),
    "llama4": ("refused: experts are run wrongly", WORKS),
    "llama4_text": (STACKS, WORKS),
    "phimoe": (ALONE, WORKS),
    "mamba2": (WORKS, WORKS),
}


@pytest.mark.slow
def test_each_works_or_is_refused_at_once(tmp_path):
    targets = sweeping.TARGETS[:2]
    command = [sys.executable, "-m", "tests.sweep", *EXPECTED, "--folder", tmp_path, "--targets", *targets]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=sweeping.ROOT)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    outcomes = {name: json.loads((tmp_path / name / "verdict.json").read_text()) for name in EXPECTED}
    assert {name: tuple(table.cell(own[target]) for target in targets) for name, own in outcomes.items()} == EXPECTED


def test_the_documented_table_has_every_type_and_no_fault():
    from tests.sweep.small import TYPES

    page = (sweeping.ROOT / "docs" / "models.md").read_text(encoding="utf-8").partition(table.START)[2]
    assert [name for name in TYPES if f"`{name}`" not in page] == []
    assert "**fault**" not in page
