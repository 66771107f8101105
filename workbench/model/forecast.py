"""Memory, disk and time of a whole job, from shapes alone. Importing this does not import torch."""

from typing import Any, NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.model.allowances import default_samples, gradient_bytes, gradient_share
from workbench.model.dimensions import dimensions
from workbench.model.duration import Seconds, Work, modelled_seconds
from workbench.model.memory import MemoryPlan, Peaks, Planner
from workbench.runtime.hardware import Hardware
from workbench.text.windows import split_sizes
from workbench.util.console import size_text

_OPTIONS, _OPTION_BITS = 3, 6.5  # That a search of the default menu rounds for each layer, and their mean size.
_USUAL_TRIALS = 8  # Before a search stops by itself.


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
            f"{size_text(self.disk.total)} in the cache; roughly {time}."
        )


def forecast_job(
    layout: Layout,
    hardware: Hardware,
    samples: int | None,
    seq_len: int,
    own_text: bool = True,
    gptq: bool = True,
    trials: int | None = None,
) -> JobForecast:
    """Of `run` with the default menu."""
    sizes, windows = dimensions(layout), split_sizes(samples or default_samples(layout, hardware, seq_len))
    planner, in_float32 = (Planner(layout, own, seq_len) for own in (hardware, hardware._replace(number_bytes=4)))
    plan, measuring = planner.plan(), in_float32.plan()
    probed, written = windows["calibration"] + windows["validation"], sum(windows.values())
    sampled = plan._replace(sampled_rows=-(-written // -(-written // plan.sampled_rows)))
    found, room, writes = planner.peaks(sampled), planner.room(plan), own_text and not plan.streamed
    peaks = Peaks(
        found.sampling * writes,
        found.analysis + min(room, planner.stored(plan, probed)),
        (found.rounding + min(room, planner.hidden_bytes(probed))) * gptq,
        in_float32.peaks(measuring).measuring
        + min(in_float32.room(measuring), 2 * in_float32.hidden_bytes(windows["test"])),
    )
    tokens, dense = probed * seq_len, sum(layer.kind != "expert" for layer in layout.layers)
    disk = Disk(
        int(gradient_bytes(layout, tokens) * gradient_share(layout, tokens)),
        int((sizes.weights - sizes.outside) * (1 if trials == 0 else _OPTIONS) * _OPTION_BITS / 8) * gptq,
        planner.spilled(plan, probed),
        4 * sizes.statistics + 2 * dense * windows["calibration"] * seq_len,
    )
    trials = (1 if plan.streamed else _USUAL_TRIALS) if trials is None else trials
    work = Work(windows, seq_len, _OPTIONS * gptq, trials, writes)
    seconds = modelled_seconds(sizes, hardware, plan, measuring.streamed, work)
    return JobForecast(hardware, windows["calibration"], seq_len, plan, peaks, disk, seconds)
