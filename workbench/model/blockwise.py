"""Learning what a model's blocks pass each other, and refusing a model that a block at a time would mismeasure."""

import math
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.architecture import WITHOUT_RUNNING
from workbench.errors import WorkbenchError, first_line
from workbench.model.activation_store import ActivationStore
from workbench.model.head import Head, ReplayedHead
from workbench.model.replay import Batch, Replay

if TYPE_CHECKING:
    from workbench.model.runner import Runner

_SHAPE = (3, 7)  # Windows and tokens. No other axis of a hidden state is likely to have these sizes.


class Learned(NamedTuple):
    axes: tuple[int, int]  # Of windows and tokens in a hidden state.
    head: Head


@torch.no_grad()
def learn(runner: "Runner", replay: Replay) -> Learned:
    layout, store = runner.layout, ActivationStore(math.inf, 0, runner.runtime.cache)
    tokens = torch.arange(5, 5 + math.prod(_SHAPE), device=runner.device).view(_SHAPE)
    try:
        expected = runner.forward(Batch(tokens, {}, store)).float()
    except (WorkbenchError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture fails in its own way.
        raise WorkbenchError(
            f"transformers cannot run {layout.name} on text alone ({type(error).__name__}: {first_line(error)}). "
            f"{WITHOUT_RUNNING}"
        ) from error
    if not expected.softmax(-1).isfinite().all():
        raise WorkbenchError(f"{layout.name} gives NaN or infinite logits. Check its weights.")
    for replay.keeps_extras in (False, True):
        try:
            (batch,) = runner.through_blocks([Batch(tokens, {}, store)])
            assert batch.hidden is not None
            windows, length = map(batch.hidden.shape.index, _SHAPE)
            if _close(runner.logits(batch), expected):
                return Learned((windows, length), _head(runner, replay, batch, expected))
        except (WorkbenchError, torch.OutOfMemoryError):
            raise
        except Exception:  # A block missed something that an earlier one gives.
            continue
    raise WorkbenchError(
        f"The blocks of {layout.model_type} cannot be run one at a time, which measuring needs. {WITHOUT_RUNNING}"
    )


def _head(runner: "Runner", replay: Replay, sample: Batch, expected: Tensor) -> Head:
    head = ReplayedHead(runner.model.get_output_embeddings(), partial(replay.logits, sample))
    with suppress(AttributeError, IndexError, RuntimeError, TypeError):
        features = head.features(partial(replay.logits, sample))
        assert sample.hidden is not None
        sample.hidden = torch.ones_like(sample.hidden)  # Hooks that watch for large values will see it.
        if _close(head.logits(features.flatten(0, 1)[2:10]), expected.flatten(0, 1)[2:10]):
            return head
    return Head()


def _close(found: Tensor, expected: Tensor) -> bool:
    finite = expected.isfinite()
    return bool((found.float() - expected).where(finite, 0).norm() <= 1e-2 * expected.where(finite, 0).norm())
