"""Measured KL from the source model to a changed one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from workbench.errors import WorkbenchError
from workbench.model.replay import Batch
from workbench.model.runner import Runner
from workbench.model.weights import Weights
from workbench.text.windows import Windows


class TokenScores(NamedTuple):
    kl: np.ndarray  # [windows, length], nats
    agrees: np.ndarray  # [windows, length]: 1 where the most likely token is the same
    loss: np.ndarray  # [windows, length - 1]: -log p of the text's next token
    source_loss: np.ndarray


class Reference:
    """The source's answers on some windows, kept as hidden states: logits would be a hundred times larger."""

    def __init__(self, runner: Runner, windows: Windows, advance: Callable[[float], object] | None = None) -> None:
        self.runner, self.tokens, self._windows = runner, windows.tokens, windows
        self._by_batch_size: dict[int, list[Batch]] = {}
        runner.retry_on_oom(lambda: self._expected(advance), self.tokens.shape[1])

    def compare(self, weights: Weights, advance: Callable[[float], object] | None = None) -> TokenScores:
        return self.runner.retry_on_oom(lambda: self._compare(weights, advance), self.tokens.shape[1])

    def release(self) -> None:
        """Free the source's answers. A later comparison works them out again."""
        for batch in (batch for batches in self._by_batch_size.values() for batch in batches):
            batch.release()
        self._by_batch_size = {}

    def _expected(self, advance: Callable[[float], object] | None = None) -> list[Batch]:
        runner = self.runner
        if runner.batch_tokens not in self._by_batch_size:
            self.release()
            self._by_batch_size = {runner.batch_tokens: runner.finish(self._windows, advance)}
        return self._by_batch_size[runner.batch_tokens]

    @torch.no_grad()
    def _compare(self, weights: Weights, advance: Callable[[float], object] | None) -> TokenScores:
        runner, batches = self.runner, self._expected()
        with runner.using(weights):
            finished = runner.finish(self._windows, advance)
        parts = []
        for expected, changed in zip(batches, finished, strict=True):
            log_p = self._log_probabilities(expected)
            with runner.using(weights):
                scores = _scores(log_p, self._log_probabilities(changed), expected.tokens)
            changed.release()
            parts.append(_over_text(scores, expected.counted))
        found = TokenScores(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))
        if np.isnan(found.source_loss).any():
            raise WorkbenchError(f"{runner.layout.name} gives NaN or infinite logits on this text. Check its weights.")
        if not np.isfinite(found.kl).all():
            raise WorkbenchError(
                f"Once quantized, {runner.layout.name} gives NaN or infinite logits, so it has no KL. "
                "`workbench check` finds scales that are not finite; else give its layers more bits."
            )
        return found

    def _log_probabilities(self, batch: Batch) -> torch.Tensor:
        return self.runner.logits(batch).log_softmax(-1, dtype=torch.float32)


def _scores(log_p: torch.Tensor, log_q: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    agrees = log_q.gather(-1, log_p.max(-1, keepdim=True).indices)[..., 0] == log_q.amax(-1)
    loss, source_loss = (-logs[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0] for logs in (log_q, log_p))
    masked = log_p == -torch.inf  # There the term is zero, and the arithmetic gives NaN.
    kl = log_q.neg_().add_(log_p).mul_(log_p.exp_()).masked_fill_(masked, 0).sum(-1)
    return kl, agrees.float(), loss, source_loss


def _over_text(scores: tuple[torch.Tensor, ...], counted: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """A place that does not count takes its window's mean, so that means are those of the text alone."""
    if counted is None:
        return scores
    predicted = counted[:, :-1] & counted[:, 1:]
    pairs = zip(scores, (counted, counted, predicted, predicted), strict=True)
    return tuple(x.where(kept, x.where(kept, 0).sum(1, True) / kept.sum(1, True).clamp(min=1)) for x, kept in pairs)
