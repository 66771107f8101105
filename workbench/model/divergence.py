"""Measured KL from the source model to a changed one."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.errors import WorkbenchError
from workbench.model.replay import Activation, Batch, Projection
from workbench.model.runner import Runner
from workbench.runtime.devices import cached_rows
from workbench.targets.weights import Weights
from workbench.text.sequences import Sequences

_NOISE_SEQUENCES = 2
_FOLLOWED_TOKENS = 128  # Whose hidden states are compared after each block.


class TokenScores(NamedTuple):
    kl: np.ndarray  # [sequences, length], nats
    agrees: np.ndarray  # [sequences, length]: 1 where the most likely token is the same
    loss: np.ndarray  # [sequences, length - 1]: -log p of the text's next token
    source_loss: np.ndarray
    top: np.ndarray  # [sequences, length]: the most likely token
    source_top: np.ndarray
    top_probability: np.ndarray
    source_top_probability: np.ndarray
    error_by_block: tuple[float, ...] = ()  # The mean relative error of the hidden state after each block.


class _Trace:
    """Keeps the hidden states of a few evenly spaced tokens of each sequence, after each block."""

    def __init__(self, runner: Runner, sequences: Sequences) -> None:
        self._runner, self._parts = runner, dict[int, list[torch.Tensor]]()
        # Only places that count in every sequence, if there are any, so that no padding is followed.
        places = np.flatnonzero(common if (common := sequences.mask.all(0)).any() else sequences.mask.any(0))
        step = max(1, len(places) * len(sequences) // _FOLLOWED_TOKENS)
        self._places = torch.tensor(places[::-step].copy(), device=runner.device)

    def watch(self, block: int, _: Batch, output: torch.Tensor) -> None:
        kept = self._runner.by_sequence(output).index_select(1, self._places)
        self._parts.setdefault(block, []).append(kept.flatten(2).flatten(0, 1).float())

    def by_block(self) -> list[torch.Tensor]:
        return [torch.cat(parts) for parts in self._parts.values()]


class Reference:
    """The source's answers on some sequences, kept as the head's inputs: logits would be a hundred times larger."""

    def __init__(
        self,
        runner: Runner,
        sequences: Sequences,
        advance: Callable[[float], object] | None = None,
        noise: bool = False,
    ) -> None:
        self.runner, self.tokens, self.sequences = runner, sequences.tokens, sequences
        self._features: list[Activation] = []  # Of each sequence.
        # With `noise`, the mean size of the KL per token that rounding alone gives between two runs of the source.
        self.noise_floor = math.nan
        self._hidden: list[torch.Tensor] = []  # Of the followed tokens, after each block.
        runner.retry_on_oom(lambda: self._run_source(advance, noise), self.tokens.shape[1])

    def compare(self, weights: Weights, advance: Callable[[float], object] | None = None) -> TokenScores:
        return self.runner.retry_on_oom(lambda: self._compare(weights, advance), self.tokens.shape[1])

    @torch.no_grad()
    def against(self, logits: Callable[[int], torch.Tensor]) -> TokenScores:
        """Compare the source with a model that is run elsewhere. `logits` gives those of its next so many tokens."""
        if not self._features:
            self._run_source(None, noise=False)
        return self._finite(self._scored(self.runner.batches(self.sequences), self.runner.source_head, logits))

    def backpropagate(
        self, numbers: Sequence[int], weights: Weights, watching: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Take the gradient of these sequences' KL back to the weights that ask for one while they are `watching`."""
        runner = self.runner

        def attempt() -> None:
            source_head = runner.source_head
            groups = runner.together(self.sequences, numbers, runner.backward_tokens)
            batches = [runner.start(self.sequences.take(group)) for group in groups]
            with runner.using(weights), watching(), torch.enable_grad():
                runner.backpropagate(batches, lambda n, features: self._from_features(groups[n], source_head, features))

        runner.retry_on_oom(attempt, self.tokens.shape[1])

    def _from_features(self, numbers: list[int], source_head: Projection, features: torch.Tensor) -> None:
        head, flat, gradients = self.runner.head, features.detach().flatten(0, 1), []
        expected = torch.cat([self._features[number].get() for number in numbers])
        shares = self.sequences.mask[numbers] * self.sequences.factors[numbers, None]
        shares = torch.tensor(shares, dtype=torch.float32, device=flat.device).view(-1, 1)
        for run in self.runner.logit_runs(len(flat)):
            with torch.no_grad():
                source = head.logits(expected[run], source_head).softmax(-1, dtype=torch.float32)
            logits = head.logits(leaf := flat[run].requires_grad_())
            logits.backward(logits.detach().softmax(-1, dtype=torch.float32).sub_(source).mul_(shares[run]))
            gradients.append(leaf.grad)
            del logits, source
        features.backward(torch.cat(gradients).view_as(features))  # type: ignore[arg-type]

    def release(self) -> None:
        """Free the source's answers. A later comparison works them out again."""
        while self._features:
            self._features.pop().release()

    @torch.no_grad()
    def _run_source(self, advance: Callable[[float], object] | None, noise: bool) -> None:
        runner, sequences = self.runner, self.sequences
        runner.require_blockwise()
        self.release()
        twins = runner.batches(sequences.take(range(min(len(sequences), _NOISE_SEQUENCES)))) if noise else []
        trace = _Trace(runner, sequences)
        runner.through_blocks((batches := runner.batches(sequences)) + twins, advance, twins, trace.watch)
        self._hidden = trace.by_block()
        features: list[Activation] = []
        for batch in batches:
            features += map(runner.activations.put, runner.features(batch))
            batch.release()
        self._features = features
        if twins:
            self.noise_floor = float(np.abs(self._scored(twins, runner.source_head).kl).mean())

    @torch.no_grad()
    def _compare(self, weights: Weights, advance: Callable[[float], object] | None) -> TokenScores:
        if not self._features:
            self._run_source(None, noise=False)
        runner, source_head = self.runner, self.runner.source_head
        trace = _Trace(runner, self.sequences)
        with runner.using(weights):
            scores = self._finite(self._scored(runner.finish(self.sequences, advance, trace.watch), source_head))
        pairs = zip(trace.by_block(), self._hidden, strict=True)
        # Token by token, or the few with massive activations would hide all the others.
        errors = [((own - source).norm(dim=1) / source.norm(dim=1).clamp(min=1e-30)).mean() for own, source in pairs]
        return scores._replace(error_by_block=tuple(torch.stack(errors).tolist()))

    def _finite(self, found: TokenScores) -> TokenScores:
        if not np.isfinite(found.kl).all():
            raise WorkbenchError(
                f"Once quantized, {self.runner.layout.name} gives NaN or infinite logits, so it has no KL. "
                "`workbench check` finds scales that are not finite; else give its layers more bits."
            )
        return found

    def _scored(
        self, batches: list[Batch], source_head: Projection, given: Callable[[int], torch.Tensor] | None = None
    ) -> TokenScores:
        runner, parts, stored = self.runner, [], iter(self._features)
        for batch in batches:
            expected = torch.cat([next(stored).get() for _ in range(len(batch.tokens))])
            changed = expected if given else runner.features(batch).flatten(0, 1)
            following = batch.tokens.roll(-1, 1).flatten()
            batch.release()
            runs: list[torch.Tensor] = []
            for run in runner.logit_runs(len(following)):
                source = runner.head.logits(expected[run], source_head)
                logits = given(len(source)).to(source.device) if given else runner.head.logits(changed[run])
                if logits.shape != source.shape:
                    raise WorkbenchError(f"it has {logits.shape[1]} logits, and the source {source.shape[1]}.")
                runs += (_scores(source[rows], logits[rows], following[run][rows]) for rows in cached_rows(source))
                del source, logits
            kl, agrees, loss, source_loss, *tops = torch.cat(runs, 1).unflatten(1, batch.tokens.shape)
            parts.append((*_over_text((kl, agrees, loss[:, :-1], source_loss[:, :-1]), batch.counted), *tops))
        columns: list[Any] = [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]
        found = TokenScores(*columns)
        if np.isnan(found.source_loss).any():
            raise WorkbenchError(f"{runner.layout.name} gives NaN or infinite logits on this text. Check its weights.")
        return found


def _scores(source: torch.Tensor, logits: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    """The fields of `TokenScores`, for [tokens, vocabulary]."""
    log_p, log_q = (x.log_softmax(-1, dtype=torch.float32) for x in (source, logits))
    (source_highest, source_top), (highest, top) = log_p.max(-1), log_q.max(-1)
    agrees = log_q.gather(-1, source_top[:, None])[:, 0] == highest
    loss, source_loss = (-logs.gather(-1, following[:, None])[:, 0] for logs in (log_q, log_p))
    masked = log_p == -torch.inf  # There the term is zero, and the arithmetic gives NaN.
    kl = torch.sub(log_p, log_q, out=log_q).mul_(log_p.exp_()).masked_fill_(masked, 0).sum(-1)
    tops = top.float(), source_top.float(), highest.exp(), source_highest.exp()
    return torch.stack([kl, agrees.float(), loss, source_loss, *tops])


def _over_text(scores: tuple[torch.Tensor, ...], counted: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """A place that does not count takes its sequence's mean, so that means are those of the text alone."""
    if counted is None:
        return scores
    predicted = counted[:, :-1] & counted[:, 1:]
    pairs = zip(scores, (counted, counted, predicted, predicted), strict=True)
    return tuple(x.where(kept, x.where(kept, 0).sum(1, True) / kept.sum(1, True).clamp(min=1)) for x, kept in pairs)
