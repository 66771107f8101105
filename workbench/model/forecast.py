"""Memory, disk and time of a whole job, from shapes alone. Importing this does not import torch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.model.memory import (
    Dimensions,
    MemoryPlan,
    Peaks,
    Planner,
    default_samples,
    dimensions,
    gradient_bytes,
    gradient_share,
)
from workbench.runtime.hardware import Hardware
from workbench.schemes.roundings import TUNING_STEPS
from workbench.text.sequences import split_sizes
from workbench.util.console import size_text

# The rough time of a job's stages, modelled from shapes and a device's speeds.
#
# benchmarks/gpu_rehearsal.py counts the launches that these constants stand for.

_FORWARD, _PROBE, _AN_EXPERT = 70, 300, 12  # Launches for one block, and for each expert that a forward pass reaches.
_SOLVE = 160  # Launches for one band of gptq.
_SCORED, _ENTRANTS = 6, 3  # Schemes of an analysis, and models of an evaluation.


class Work(NamedTuple):
    """What a job does, apart from the model."""

    sequences: Mapping[str, int]  # Of each split.
    seq_len: int
    options: float  # That are rounded with gptq, for each layer.
    trials: int
    writes_text: bool
    tuned: int = 0  # Checkpoints that get the steps of `tuned`.


class Seconds(NamedTuple):
    sampling: float
    analysis: float
    rounding: float
    measuring: float
    host: float = 0.0  # Starting, hashing the source, and writing the cache and the checkpoint.


def modelled_seconds(sizes: Dimensions, hardware: Hardware, plan: MemoryPlan, streams_kl: bool, work: Work) -> Seconds:
    """`streams_kl`: whether the model is streamed in float32, in which KL is measured."""
    speeds, length = hardware.speeds, work.seq_len
    calibration, validation, confirmation, test = (count * length for count in work.sequences.values())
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
        steps = length * math.ceil(sum(work.sequences.values()) / plan.sampled_rows)
        moved = steps * sizes.weights * hardware.number_bytes / speeds.memory
        sampling = taking(moved + 2 * active * length * sum(work.sequences.values()) / speed, steps * forward)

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
        # The correction is one more rounding with two models. Each step of the tuning loads all weights anew.
        correcting = 3 * running + 2 * sums / speeds.float32 + taking(solving / speeds.float32, launches) / work.options
        tuning = passes(calibration, at_once, (4 + plan.streamed) * (1 + head / active), speed)
        rounding += work.tuned * (correcting + tuning + TUNING_STEPS * reading / 4 * (1 + plan.streamed))

    measured = (2 + 2 * work.trials) * (validation + confirmation) / 2 + (_ENTRANTS + 1) * test
    loads = (work.trials + _ENTRANTS + 2) * (1 if streams_kl else 0.5)
    measuring = passes(int(measured), plan.batch_tokens, 1 + head / active, speeds.float32) + loads * reading / 2
    return Seconds(sampling, analysis, rounding, measuring)


_OPTIONS, _OPTION_BITS = 3, 6.5  # That a search of the default menu rounds for each layer, and their mean size.


_STARTING = (15, 40)  # Seconds for imports, the tokenizer and compiling kernels, on a CPU and on a GPU.


class Disk(NamedTuple):
    """Bytes in the cache."""

    gradients: int
    rounded_layers: int
    activations: int
    analysis: int

    @property
    def total(self) -> int:
        """The activations are gone before anything is rounded."""
        return self.gradients + max(self.rounded_layers, self.activations) + self.analysis


class JobForecast(NamedTuple):
    hardware: Hardware
    samples: int
    seq_len: int
    plan: MemoryPlan
    peaks: Peaks
    disk: Disk
    seconds: Seconds

    @property
    def fits(self) -> bool:
        return max(self.peaks) <= self.hardware.free

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.hardware.kind,
            "fits": self.fits,
            "samples": self.samples,
            "seq_len": self.seq_len,
            "mode": self.plan.mode,
            "peak_bytes": self.peaks._asdict(),
            "cache_bytes": self.disk._asdict(),
            "modelled_seconds": {stage: round(seconds) for stage, seconds in self.seconds._asdict().items()},
        }

    def __str__(self) -> str:
        minutes = sum(self.seconds) / 60
        time = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, round(minutes))} min"
        memory = f"{size_text(max(self.peaks))} of memory, with {'' if self.fits else 'only '}"
        return (
            f"Forecast for a run on {self.hardware.kind} with {self.samples} x {self.seq_len} tokens: "
            f"{self.plan.mode}; {memory}{size_text(self.hardware.free)} at hand; "
            f"{size_text(self.disk.total)} of disk needed for the cache; the time is estimated at {time}."
        )


def forecast_job(
    layout: Layout,
    hardware: Hardware,
    samples: int | None,
    seq_len: int,
    own_text: bool = True,
    gptq: bool = True,
    trials: int | None = None,
    tuned: int = 0,
) -> JobForecast:
    """Return the forecast of `run` with the default menu."""
    sizes, sequences = dimensions(layout), split_sizes(samples or default_samples(layout, hardware, seq_len))
    planner, in_float32 = (Planner(layout, own, seq_len) for own in (hardware, hardware._replace(number_bytes=4)))
    plan, measuring = planner.plan(), in_float32.plan()
    probed, written = sequences["calibration"] + sequences["validation"], sum(sequences.values())
    sampled = plan._replace(sampled_rows=-(-written // -(-written // plan.sampled_rows)))
    found, room, writes = planner.peaks(sampled), planner.room(plan), own_text and not plan.streamed
    peaks = Peaks(
        found.sampling * writes,
        found.analysis + min(room, planner.stored(plan, probed)),
        (found.rounding + min(room, planner.hidden_bytes(probed))) * gptq,
        in_float32.peaks(measuring).measuring
        + min(in_float32.room(measuring), 2 * in_float32.hidden_bytes(sequences["test"])),
    )
    tokens, dense = probed * seq_len, sum(layer.kind != "expert" for layer in layout.layers)
    disk = Disk(
        int(gradient_bytes(layout, tokens) * gradient_share(layout, tokens)),
        int((sizes.weights - sizes.outside) * ((1 if trials == 0 else _OPTIONS) + tuned) * _OPTION_BITS / 8) * gptq,
        planner.spilled(plan, probed),
        4 * sizes.statistics + 2 * dense * sequences["calibration"] * seq_len,
    )
    trials = 1 if trials is None else trials
    work = Work(sequences, seq_len, _OPTIONS * gptq, trials, writes, tuned)
    seconds = modelled_seconds(sizes, hardware, plan, measuring.streamed, work)
    # The source is hashed, and the checkpoint is written, read back and hashed, which is about as many bytes again.
    on_host = (disk.total + disk.activations + 4 * sizes.weights) / hardware.speeds.writing
    seconds = seconds._replace(host=_STARTING[hardware.gpu] + on_host)
    return JobForecast(hardware, sequences["calibration"], seq_len, plan, peaks, disk, seconds)
