"""`compare`: any checkpoints of one model, on the same tokens."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.checkpoint.architecture import require_runnable
from workbench.errors import DiskFullError, PluginError, WorkbenchError, explaining_full_disk, warn
from workbench.evaluation.behaviour import Questions
from workbench.evaluation.comparison import Comparison, Entry, WorstToken
from workbench.evaluation.held_out import Request, fresh_sequences, proof_of
from workbench.evaluation.locating import Checkpoints, Entrant, entrants
from workbench.evaluation.opening import OpenedCheckpoint, open_checkpoint, optional_part
from workbench.evaluation.simulation import SimulatedCheckpoint, round_all
from workbench.model.divergence import Reference, TokenScores
from workbench.model.model import AnyModel, Model, opened
from workbench.model.precision import float32_runner
from workbench.model.sampling import PROMPTS, as_text, continuations, prompt_tokens, spelled
from workbench.recipe.provenance import LOCAL_MODEL
from workbench.recipe.recipe import Recipe
from workbench.runtime.devices import device_name
from workbench.runtime.settings import Runtime
from workbench.sensitivity.table import Sensitivity
from workbench.text.documents import Text
from workbench.text.seen import SeenText
from workbench.text.sequences import Sequences
from workbench.util.files import PathLike, as_path
from workbench.util.options import with_shared_options
from workbench.writer.applied import for_sharing

_WORST, _CONTEXT = 5, 24  # Tokens.
_Candidate = OpenedCheckpoint | SimulatedCheckpoint


@with_shared_options
@explaining_full_disk()
def compare(
    model: AnyModel,
    checkpoints: Checkpoints,
    text: Text | Sensitivity | None = None,
    *,
    tokenizer: Any = None,
    samples: int | None = None,
    seq_len: int | None = None,
    prompts: Sequence[str] = PROMPTS,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Comparison:
    """Rank checkpoints of one model by their KL from it, all on the same tokens.

    Ours, AutoRound, GPTQ, AWQ, compressed-tensors, MLX and GGUF are decoded. Any other that transformers loads is run
    in a process of its own. One of another model or tokenizer, or that cannot be run, is refused with a warning.

    Args:
        checkpoints: Up to 40 folders, GGUF files, Hub ids (`owner/name:Q4_K_M` for a GGUF file) or results of
            `quantize` and `run`; or a mapping from names to those. Recipes, presets and search results are rounded
            and measured in memory. A list under one name is a series, which plots draw as a line.
        text: Text to measure on. Sequences that any of our checkpoints was fitted to are passed over. An analysis
            gives its test part. By default it is the model's own test text, as in `evaluate`.
        samples: Sequences to measure on. By default 16.
        seq_len: Tokens per sequence. By default 256.
        prompts: What each checkpoint answers, greedily, in 40 tokens.

    Returns:
        A `Comparison`, with KL in nats per token, measured in float32. `.refused` has the cause of each refusal.

    Raises:
        WorkbenchError: If no checkpoint can be compared, or the text is too short.

    Example:
        >>> wb.compare(model, {"ours": checkpoint}, samples=2, seq_len=32).to_frame()["name"][0]
        'ours'
    """
    given = entrants(checkpoints)
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    request = Request.of(text, samples, seq_len, seed)
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as found:
        require_runnable(found.layout, found.runtime.trust_remote_code)
        request.require_counts(found.layout)
        comparing, candidates = _ComparisonRunner(found, prompts, given), dict[str, _Candidate]()
        for name, (own, *_) in given.items():
            with comparing.refusing(name):
                one = SimulatedCheckpoint(own, found) if isinstance(own, Recipe) else open_checkpoint(own, found)
                if seen := one.seen_text(found.runtime.cache):
                    comparing.seen[name] = seen
                candidates[name] = one
        comparing.require_any(candidates)
        sequences, checked, origin = fresh_sequences(found, request, list(comparing.seen.values()))
        round_all(one for one in candidates.values() if isinstance(one, SimulatedCheckpoint))
        with found.runtime.progress("Comparing", len(candidates), "file") as bar:
            for untied in (False, True):  # An untied head takes a model with one more layer.
                if alike := {
                    name: x for name, x in candidates.items() if bool(x.weights and x.weights.layout.untied) == untied
                }:
                    comparing.measure(alike, sequences, checked, bar)
        places = {name: own.given for name, own in given.items() if not isinstance(own.given, Recipe)}
        public = [name for name, own in given.items() if own.is_named]
        public += [name for name in candidates if name in places and not as_path(places[name]).exists()]  # On the Hub.
        public += [*request.public, *(prompt for prompt in prompts if prompt in PROMPTS)]
        return comparing.result(sequences, origin, public + comparing.public_causes(places))


class _ComparisonRunner:
    def __init__(self, model: Model, prompts: list[str], given: Mapping[str, Entrant]) -> None:
        self._given = given
        self._model, self._prompts, self._openings = model, prompts, prompt_tokens(model, prompts)
        self._entries: list[Entry] = []
        self._refused: dict[str, str] = {}
        self._source: dict[str, Any] = {}
        self._answers: list[list[int]] = []  # The source's, to the questions that follow the prompts.
        self._optional: dict[str, Counter[str]] = {}  # The bytes of each checkpoint's tower and predictor.
        self.seen: dict[str, SeenText] = {}

    @contextmanager
    def refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (DiskFullError, PluginError):
            raise
        except WorkbenchError as error:
            # Without the source's name, which may be a folder's, most causes can be shared.
            source = re.escape(self._model.source.name)
            self._refused[name] = re.sub(rf"\b(than|of) {source}(?![\w-])", r"\1 the source", str(error))
            warn(f"{name} is left out. {error}")

    def require_any(self, remaining: object) -> None:
        if not remaining:
            causes = " ".join(f"{name}: {cause}" for name, cause in self._refused.items())
            raise WorkbenchError(f"No checkpoint can be compared. {causes}")

    def measure(self, candidates: dict[str, _Candidate], sequences: Sequences, checked: Sequences, bar: Any) -> None:
        """The candidates are all tied as the source is, or all untied."""
        first, questions = next(iter(candidates.values())).weights, Questions(self._model, *sequences.tokens.shape)
        with float32_runner(self._model.matching(first.layout) if first else self._model) as runner:
            reference = Reference(runner, sequences, noise=not self._source)
            if not self._source:
                if runner.streamed and self._prompts:
                    warn("No generations are made, since a streamed model would be read again for each token.")
                    self._prompts, self._openings = [], []
                self._openings += [] if runner.streamed else questions.rows
                written = continuations(runner.whole(), self._openings, runner.device)
                self._answers = written[len(self._prompts) :]
                self._source = {"device": device_name(runner.device), "noise_floor": reference.noise_floor}
                self._source["source_generations"] = self._spelled(written)
                self._source["source_behaviour"] = questions.behaviour(self._answers, self._answers)
            for name, candidate in candidates.items():
                with self.refusing(name):
                    scores, tokens = candidate.measured(reference, self._openings)
                    entry = self._entry(name, candidate, scores, tokens, sequences, checked)
                    behaviour = questions.behaviour(tokens[len(self._prompts) :], self._answers)
                    self._entries.append(entry.model_copy(update={"behaviour": behaviour}))
                    self._source["source_loss"] = scores.source_loss.mean(1).tolist()
                bar.update()
            reference.release()

    def public_causes(self, places: Mapping[str, PathLike]) -> list[str]:
        """Return the causes of refusals that name no path, file or folder."""

        def names_any(cause: str, name: str) -> bool:
            place = as_path(places.get(name, name))
            words = {name, self._model.source.name, place.name, place.resolve().name, place.resolve().parent.name}
            return any(word in cause for word in (*filter(None, words), "/", "\\", ".gguf", ".safetensors"))

        return [cause for name, cause in self._refused.items() if not names_any(cause, name)]

    def result(self, sequences: Sequences, origin: str, public: list[str]) -> Comparison:
        self.require_any(self._entries)
        source, layout, length = self._model.source, self._model.layout, sequences.tokens.shape[1]
        sizes = {x.name: x.weights for x in layout.layers} | {x.name: math.prod(x.shape) for x in layout.others}
        parts = {name: optional_part(name, layout) for name in sizes}
        lacking = {part for part in parts.values() if part and not all(own[part] for own in self._optional.values())}
        entries = [
            entry.model_copy(update={"bytes": entry.bytes - sum(self._optional[entry.name][part] for part in lacking)})
            for entry in self._entries
        ]
        return Comparison(
            model=source.name if source.lineage.revision else LOCAL_MODEL,
            fingerprint=source.fingerprint,
            content_hash=source.content_hash,
            public=public,
            weights=sum(size for name, size in sizes.items() if parts[name] not in lacking),
            left_out=sorted(part for part in lacking if any(own[part] for own in self._optional.values())),
            text=origin,
            seq_len=length,
            tokens=int(sequences.mask.sum()),
            domains=list(sequences.domains),
            domain_weights=dict(sequences.weights),
            positions=[(band.start + 1, band.stop) for band in _bands(sequences)],
            prompts=self._prompts,
            entries=sorted(entries, key=lambda entry: (float(np.dot(entry.kl, sequences.factors)), entry.name)),
            refused=self._refused,
            **self._source,
        )

    def _entry(
        self,
        name: str,
        checkpoint: _Candidate,
        scores: TokenScores,
        written: list[list[int]],
        sequences: Sequences,
        checked: Sequences,
    ) -> Entry:
        counted, layout = sequences.mask, self._model.layout
        self._optional[name] = checkpoint.optional_bytes(layout)
        return Entry(
            name=name,
            format=checkpoint.format,
            decoded=checkpoint.weights is not None,
            bytes=checkpoint.nbytes,
            **Entry.figures(scores, sequences),
            kl_by_position=[float(scores.kl[:, band][counted[:, band]].mean()) for band in _bands(sequences)],
            worst=self._worst(scores, sequences),
            generations=self._spelled(written),
            held_out=proof_of(checked, self.seen.get(name)),
            recipe=checkpoint.recipe.identity if checkpoint.recipe else None,
            checkpoint_hash=checkpoint.content_hash(self._model.runtime.cache),
            series=self._given[name].series,
            settings=for_sharing(checkpoint.recipe).settings if checkpoint.recipe else {},
        )

    def _worst(self, scores: TokenScores, sequences: Sequences) -> list[WorstToken]:
        """One from a sequence, as neighbours fail together, and one for a context, as sequences may open alike."""
        counted, tokenizer, found = sequences.mask, self._model.tokenizer, dict[str, WorstToken]()
        by_token = np.where(counted, scores.kl, -np.inf)
        for sequence in np.argsort(-by_token.max(1), kind="stable"):
            place = int(by_token[sequence].argmax())
            before = sequences.tokens[sequence, : place + 1][counted[sequence, : place + 1]][-_CONTEXT:]
            token = WorstToken(
                kl=scores.kl[sequence, place],
                domain=sequences.domains[sequence],
                context=spelled(tokenizer, before.tolist()),
                source_token=spelled(tokenizer, [int(scores.source_top[sequence, place])]),
                source_probability=scores.source_top_probability[sequence, place],
                token=spelled(tokenizer, [int(scores.top[sequence, place])]),
                probability=scores.top_probability[sequence, place],
            )
            found.setdefault(token.context, token)
        return list(found.values())[:_WORST]

    def _spelled(self, written: list[list[int]]) -> list[str]:
        return [as_text(self._model.tokenizer, tokens) for tokens in written[: len(self._prompts)]]


def _bands(sequences: Sequences) -> list[slice]:
    """Up to eight runs of positions, each with some text."""
    length = sequences.tokens.shape[1]
    step = max(4, -(-length // 8))
    bands = (slice(start, min(start + step, length)) for start in range(0, length, step))
    return [band for band in bands if sequences.mask[:, band].any()]
