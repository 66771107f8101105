"""The rough time of a job's stages, modelled from shapes and a device's speeds. Importing this does not import torch.

benchmarks/gpu_rehearsal.py counts the launches that these constants stand for.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from workbench.model.dimensions import Dimensions
from workbench.model.memory import MemoryPlan
from workbench.runtime.hardware import Hardware

_FORWARD, _PROBE, _AN_EXPERT = 70, 300, 12  # Launches for one block, and for each expert that a forward pass reaches.
_SOLVE = 160  # Launches for one band of gptq.
_SCORED, _ENTRANTS = 6, 5  # Schemes of an analysis, and models of an evaluation.


class Work(NamedTuple):
    """What a job does, apart from the model."""

    windows: Mapping[str, int]  # Of each split.
    seq_len: int
    options: float  # That are rounded with gptq, for each layer.
    trials: int
    writes_text: bool


class Seconds(NamedTuple):
    sampling: float
    analysis: float
    rounding: float
    measuring: float


def modelled_seconds(sizes: Dimensions, hardware: Hardware, plan: MemoryPlan, streams_kl: bool, work: Work) -> Seconds:
    """`streams_kl`: whether the model is streamed in float32, in which KL is measured."""
    speeds, length = hardware.speeds, work.seq_len
    calibration, validation, confirmation, test = (count * length for count in work.windows.values())
    blocks = [block for block, count in sizes.blocks.items() for _ in range(count)]
    head, speed = sizes.vocabulary * sizes.hidden, speeds.bfloat16 if hardware.number_bytes == 2 else speeds.float32
    active = sizes.active
    experts = sum(n for block in blocks for x, n, _ in block.shapes if x.kind == "expert") / 3
    layers, forward = sum(block.layers for block in blocks), _FORWARD * len(blocks) + _AN_EXPERT * experts
    reading = 2 * sizes.weights / speeds.reading

    def taking(arithmetic: float, launches: float) -> float:
        """A GPU works while Python launches."""
        return max(arithmetic, launches * speeds.launch) if hardware.gpu else arithmetic + launches * speeds.launch

    def passes(tokens: int, at_once: int, times: float, speed: float) -> float:
        """`times` the work of a forward pass."""
        return taking(2.6 * times * active * tokens / speed, times * forward * math.ceil(tokens / max(at_once, length)))

    sampling = 0.0
    if work.writes_text:
        steps = length * math.ceil(sum(work.windows.values()) / plan.sampled_rows)
        moved = steps * sizes.weights * hardware.number_bytes / speeds.memory
        sampling = taking(moved + 2 * active * length * sum(work.windows.values()) / speed, steps * forward)

    at_once, again = plan.batch_tokens if plan.recomputes else plan.probe_tokens, plan.recomputes
    probing = passes(calibration, at_once, 2 + again + (_PROBE / _FORWARD - 2) * hardware.gpu, speed)
    scoring = taking(_SCORED * sizes.weights * 24 / speeds.memory, _SCORED * 20 * layers)
    analysis = probing + scoring + reading * (2 + plan.streamed)

    rounding = 0.0
    if work.options:
        seen, sums, solving, launches = calibration + validation, calibration * sizes.matrix_terms, 0.0, 0.0
        for block in blocks:
            for shape, count, two_sided in block.shapes:
                widths = 1.5 * shape.columns + shape.rows * bool(two_sided) + 4000  # The last is scales and the check.
                solving += count * (2 * shape.columns**3 + work.options * shape.columns * shape.rows * widths)
                solves = math.ceil(count / shape.batch(plan.solve_elements)) * (16 if two_sided else 1)
                launches += work.options * (_SOLVE * solves + 60 * count)
        running = passes(seen, plan.batch_tokens, 2, speed) + passes(validation, at_once, 2, speed)
        rounding = running + sums / speeds.float32 + taking(solving / speeds.float32, launches) + reading

    measured = (2 + 2 * work.trials) * (validation + confirmation) / 2 + (_ENTRANTS + 1) * test
    loads = (work.trials + _ENTRANTS + 2) * (1 if streams_kl else 0.5)
    measuring = passes(int(measured), plan.batch_tokens, 1 + head / active, speeds.float32) + loads * reading / 2
    return Seconds(sampling, analysis, rounding, measuring)
