"""What the default run asks of a GPU, counted without one, and the time that this implies on an H100 (modelled).

Each stage runs on one block and on two, under the whole model's plan, and the counts are extended to its depth.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from unittest import mock

import numpy as np
import shapes
from pretended_gpu import Counts, PretendedGpu, PretendedRuntime

import workbench as wb
from workbench.model import sampling
from workbench.model.divergence import Reference
from workbench.model.forecast import JobForecast
from workbench.model.memory import Planner, dimensions
from workbench.model.model import Model, ModelReference
from workbench.model.precision import float32_runner
from workbench.rounding import layer_cache, tuning
from workbench.rounding.correction import CorrectingQuantizer
from workbench.rounding.quantizer import Quantizer
from workbench.runtime.cache import Cache
from workbench.runtime.hardware import H100
from workbench.schemes.roundings import GPTQ, TUNED
from workbench.schemes.scheme import DEFAULT_BITS, DEFAULT_GROUP_SIZES, TYPES, Scheme
from workbench.searching.inspection import Inspection
from workbench.searching.studies import MOST_TRIALS
from workbench.sensitivity.gradients import BlockGradients, Savepoint
from workbench.sensitivity.probe import probe
from workbench.targets import target_named
from workbench.text.sequences import Sequences, split_sequences, split_sizes
from workbench.util.console import Table

CASES = [("Llama-8B", "80GB"), *((name, "24GB") for name in shapes.CONFIGS)]
OPTIONS = Scheme(4, 64), Scheme(4, 32), Scheme(8, 128)  # As many as a default search rounds for each layer.
SAMPLING, PROBE, SCORING, ROUNDING, MEASURING = "sampling", "probe", "scoring", "gptq, 3 schemes", "one measured KL"
SHORT_PROBE, ONE_SCHEME = "probe of 16 x 256 tokens", "gptq, 1 scheme"
CODEWORDS, CORRECTING, TUNING = "gptq, IQ2_S", "tuned: correction", "tuned: one step of 64"
_STEPS = 6  # Of sampling, which are all alike.
_READS = {SAMPLING: 1, PROBE: 1, SHORT_PROBE: 1, SCORING: 1, ROUNDING: 1, ONE_SCHEME: 1, MEASURING: 0.3}
_READS |= {CODEWORDS: 1, CORRECTING: 1, TUNING: 0.2}
_MORE_PASSES = 18  # Beside a search's trials: its references and its measurements of roles, and the evaluation.
_STREAMED_PASSES = 7


class _Enough(BaseException):
    pass


@contextmanager
def _without_files() -> Iterator[None]:
    """Rounded layers become holes in their files, which are not checked."""

    def holes(path: Path, parts: list[bytes]) -> None:
        with path.open("wb") as stream:
            stream.truncate(stream.write(parts[0]) + sum(map(len, parts[1:])))

    writer = mock.MagicMock(write=holes)
    writer.__exit__.return_value = False
    with mock.patch.multiple(layer_cache, BackgroundWriter=lambda: writer, is_sound=Path.exists):
        yield


def _stages(folder: Path, whole: Inspection, low_bits: bool) -> dict[str, Counts]:
    job, gpu, found = whole.job, PretendedGpu(), {}
    runtime = PretendedRuntime(
        "meta", "bfloat16", None, False, Cache(folder / "cache", 0), False, memory=job.hardware.free
    )
    sizes, target = split_sizes(job.samples), target_named("autoround")
    count, chance = sum(sizes.values()), np.random.default_rng(0)
    tokens, domains = chance.integers(0, 300, (count, job.seq_len), np.int32), tuple(str(i % 5) for i in range(count))
    text = split_sequences(Sequences(tokens, domains), sizes)
    with ExitStack() as stack:
        stack.enter_context(mock.patch("workbench.model.runner.Planner", lambda _, *rest: Planner(whole.layout, *rest)))
        stack.enter_context(mock.patch.object(Planner, "room", return_value=0))  # They take only what is left.
        stack.enter_context(_without_files())
        model = stack.enter_context(closing(Model(ModelReference(folder), runtime)))
        runner, layout = model.runner, model.layout
        runner.prepare(job.seq_len)
        with gpu.stage():
            runner.require_blockwise()
            runner.whole()
        if not job.plan.streamed:
            bar = mock.Mock(update=mock.Mock(side_effect=[*[None] * (_STEPS - 1), _Enough]))
            complete = sampling.complete
            with gpu.stage() as counts, suppress(_Enough), mock.patch.object(sampling, "complete") as cut_short:
                cut_short.side_effect = lambda *given: complete(*given[:-1], bar)
                sampling.generate_texts(model, job.seq_len, [sampling.Draw(count, 0)])
            cut_short.reset_mock()
            times = -(-count // job.plan.sampled_rows) * job.seq_len / _STEPS
            found[SAMPLING] = Counts(
                *(times * x for x in astuple(counts)[:3]), counts.peak_bytes, times * counts.seconds
            )
        with gpu.stage() as found[SHORT_PROBE]:
            probe(runner, text["calibration"].take(range(16)), 0)
        with gpu.stage() as found[PROBE]:
            statistics = probe(
                runner, text["calibration"], 0, gradients=BlockGradients(runtime.cache, layout, "", text)
            )
        analysis = wb.Sensitivity(layout, statistics, text, {"analysis": ""}, "")
        with gpu.stage() as found[SCORING]:
            menu = target.rules.menu(DEFAULT_BITS, DEFAULT_GROUP_SIZES)
            analysis.scored(model, target, dict.fromkeys(analysis.layers, menu))
        quantizer, layers = Quantizer(model, target, GPTQ, analysis), [x for x in layout.layers if x.in_decoder]
        with gpu.stage() as found[ONE_SCHEME]:
            weights = quantizer.weights({layer.name: Scheme(4, 128) for layer in layers})
        with gpu.stage() as found[ROUNDING]:
            quantizer.kl_ratios(dict.fromkeys(layers, OPTIONS))
        if low_bits:
            low = Quantizer(model, target_named("simulated"), TUNED, analysis)
            assignment = {layer.name: TYPES["iq2_s"].scheme for layer in layers}
            with gpu.stage() as found[CODEWORDS]:
                low.weights(assignment)
            with gpu.stage() as found[CORRECTING]:
                corrected = CorrectingQuantizer(low, assignment).weights(assignment)
            with gpu.stage():
                teacher = Reference(runner, text["calibration"].take(range(-(-job.samples // 64))))
            with gpu.stage() as found[TUNING], mock.patch.object(tuning, "TUNING_STEPS", 1):
                tuning.tune(teacher, corrected, True, Savepoint(runtime.cache, None))
        with float32_runner(model) as exact:
            with gpu.stage():
                reference = Reference(exact, text["test"])
            with gpu.stage() as found[MEASURING]:
                reference.compare(weights)
    return found


def rehearse(config: dict, memory: str | int, low_bits: bool = False) -> tuple[JobForecast, dict[str, Counts]]:
    depth = config["num_hidden_layers"]
    with tempfile.TemporaryDirectory() as name:
        whole = wb.inspect(shapes.hollow(Path(name, "whole"), config), device="cuda", max_memory=memory)
        one, two = (
            _stages(shapes.hollow(Path(name, str(blocks)), config | {"num_hidden_layers": blocks}), whole, low_bits)
            for blocks in (1, 2)
        )
    job, reading = whole.job, 2 * dimensions(whole.layout).weights / H100.reading
    streams_kl = Planner(whole.layout, job.hardware._replace(number_bytes=4), job.seq_len).plan().streamed
    streamed = dict.fromkeys((ROUNDING, ONE_SCHEME, CODEWORDS, CORRECTING), True) | {MEASURING: streams_kl}
    found = {}
    for stage in one:
        found[stage] = Counts(
            *(a + (b - a) * (depth - 1) for a, b in zip(*map(astuple, (one[stage], two[stage])), strict=True))
        )
        if streamed.get(stage, job.plan.streamed):
            found[stage].peak_bytes = two[stage].peak_bytes
        reads = _READS[stage] * (stage not in (PROBE, SHORT_PROBE) or 2 * job.plan.streamed)
        found[stage].seconds += reads * reading
    return job, found


def run_seconds(job: JobForecast, found: dict[str, Counts]) -> float:
    """With the most trials that a default search runs."""
    passes = _STREAMED_PASSES + 1 if job.plan.streamed else MOST_TRIALS + _MORE_PASSES
    once = sum(found[stage].seconds for stage in (SAMPLING, PROBE, SCORING, ROUNDING) if stage in found)
    return once + passes * found[MEASURING].seconds


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("models", nargs="*", help=f"default: {' '.join(shapes.CONFIGS)}")
    options.add_argument("--low-bits", action="store_true", help="also count IQ2_S and `tuned`, which takes minutes")
    given = options.parse_args()
    os.environ["WORKBENCH_PROGRESS"] = "0"
    for name, memory in (case for case in CASES if case[0] in (given.models or shapes.CONFIGS)):
        job, found = rehearse(shapes.config_of(name), memory, given.low_bits)
        planned = dict(zip((SAMPLING, PROBE, ROUNDING, MEASURING), job.peaks, strict=True))
        rows = [
            (
                *(stage, f"{x.launches:,.0f}", f"{x.waits:,.0f}", f"{x.operations / 1e12:,.0f}"),
                *(
                    f"{x.peak_bytes / 1e9:.1f}",
                    f"{planned[stage] / 1e9:.1f}" if stage in planned else "",
                    f"{x.seconds:,.0f}",
                ),
            )
            for stage, x in found.items()
        ]
        print(f"\n{name} in {memory}. {job}")
        print(Table(("stage", "launches", "host waits", "TFLOP", "peak GB", "planned GB", "H100 s (modelled)"), rows))
        print(f"The default run: {run_seconds(job, found) / 60:.0f} min on an H100 (modelled).", flush=True)


if __name__ == "__main__":
    main()
