"""A recipe's weights as they are written. Under `tuned`, each further step stays only if it wins on held-out text."""

from collections.abc import Collection
from functools import partial

import numpy as np
import torch

from workbench.checkpoint.layout import Layout
from workbench.errors import TransientError
from workbench.model.divergence import Reference
from workbench.rounding.correction import CorrectingQuantizer
from workbench.rounding.quantizer import ROUNDING_VERSION, QuantizedWeights, Quantizer
from workbench.rounding.tuning import TunedWeights, tune
from workbench.runtime.cache import read_checksummed, write_checksummed
from workbench.schemes.scheme import Assignment
from workbench.sensitivity.gradients import (
    Savepoint,
    bulk_key,
    discard_savepoints,
    from_bytes,
    to_bytes,
    with_supplement,
)
from workbench.util.console import nats
from workbench.util.files import digest

_CORRECTED = "corrected"  # Among the stored changes: whether they are to the corrected layers.


def final_weights(
    quantizer: Quantizer, assignment: Assignment, layout: Layout, own: Collection[str] | None = None
) -> QuantizedWeights:
    """Return the weights under the whole rounding. A rank that writes only its `own` layers may get only those."""
    cache, ranks = quantizer.cache_scales(layout), quantizer.model.runtime.ranks
    if quantizer.asked is quantizer.rounding or not assignment:
        return quantizer.weights_for([{x: s for x, s in assignment.items() if own is None or x in own}], cache)[0]
    runtime, analysis = quantizer.model.runtime, quantizer.analysis
    correcting = CorrectingQuantizer(quantizer, assignment)
    norms = getattr(layout.template, "base", None) is None  # A template's norms are copied as they are.
    key = digest(ROUNDING_VERSION, correcting.key, norms, layout.fp8_cache)
    path = runtime.cache.evictable_folder(bulk_key(analysis.key, analysis.text), "tuned") / key
    if ranks.first and read_checksummed(path) is None:
        write_checksummed(path, [to_bytes(_steps(quantizer, correcting, assignment, layout, norms, key).items())])
        discard_savepoints(runtime.cache, key)
    ranks.wait()
    if (stored := read_checksummed(path)) is None:
        raise TransientError(
            "The tuned scales are not in the cache. Give all ranks one WORKBENCH_CACHE, and run again."
        )
    changes = {name: torch.from_numpy(array) for name, array in from_bytes(stored)}
    (plain,) = quantizer.weights_for([assignment], cache)
    return TunedWeights(correcting.weights_for([assignment], cache)[0] if changes.pop(_CORRECTED) else plain, changes)


def _steps(
    quantizer: Quantizer, correcting: Quantizer, assignment: Assignment, layout: Layout, norms: bool, key: str
) -> dict[str, np.ndarray]:
    plain, corrected = quantizer.weights(assignment, layout), correcting.weights(assignment, layout)
    runner, text = quantizer.model.runner, quantizer.analysis.text
    held_out = Reference(runner, text["validation"].joined(text["confirmation"]))
    measured = partial(_held_out_kl, held_out)
    figures = {"with gptq": measured(plain), "corrected": measured(corrected)}
    better = corrected if figures["corrected"] < figures["with gptq"] else plain
    fitted = Reference(runner, with_supplement(text))
    changes = tune(fitted, better, norms, Savepoint(runner.runtime.cache, f"{key}-{better is plain}"))
    fitted.release()
    untuned, figures["with tuned scales"] = min(figures.values()), measured(TunedWeights(better, changes))
    held_out.release()
    steps = ", ".join(f"{nats(kl)} {name}" for name, kl in figures.items())
    runner.runtime.say(f"KL on held-out text: {steps}. Each step is kept only if it gains.")
    kept = changes if figures["with tuned scales"] < untuned else {}
    return {_CORRECTED: np.array(better is corrected)} | {name: own.cpu().numpy() for name, own in kept.items()}


def _held_out_kl(reference: Reference, weights: QuantizedWeights) -> float:
    return float(np.mean(reference.compare(weights).kl.mean(1) * reference.sequences.factors))
