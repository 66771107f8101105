"""The text to evaluate on, and the proof that the checkpoint was not fitted to it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layout
from workbench.errors import Wording, WorkbenchError, warn
from workbench.evaluation.report import BUILT_IN, OWN_TEXT, ContaminationCheck
from workbench.model.memory import require_counts
from workbench.model.model import Model
from workbench.model.sampling import Draw, TooLargeToWriteError, held_out_draw, without_prompts
from workbench.recipe.provenance import BUILT_IN_TEXT, Calibration
from workbench.sensitivity.analysis import lender_of, own_test_text, require_same_tokens
from workbench.sensitivity.table import Sensitivity
from workbench.text.documents import Domain, Text, built_in_domains, public_names, read_domains
from workbench.text.seen import SeenText
from workbench.text.sequences import TEST_SEQUENCES, Sequences, cut_sequences, require_sequence_each
from workbench.util.names import brief

DEFAULT_LENGTH = 256
FEWEST_SEQUENCES = 2  # For an interval.


class Request(NamedTuple):
    """What the user asked to measure on."""

    domains: list[Domain] | None
    samples: int | None
    seq_len: int | None
    seed: int
    lender: Sensitivity | None = None  # An analysis whose test part was given as the text.

    @classmethod
    def of(cls, text: Text | Sensitivity | None, samples: int | None, seq_len: int | None, seed: int) -> "Request":
        if not (lender := lender_of(text)):
            assert not isinstance(text, Sensitivity)
            return cls(None if text is None else read_domains(text), samples, seq_len, seed)
        if samples is not None or seq_len is not None:
            raise WorkbenchError(
                Wording("An analysis lends its tokens as they are. Leave out {samples} and {seq_len}.")
            )
        return cls(None, len(test := lender.text["test"]), test.tokens.shape[1], seed, lender)

    @property
    def public(self) -> list[str]:
        """The domains whose names may be shared."""
        if self.lender:
            return _public_in(self.lender)
        return public_names(self.domains or ())

    @property
    def is_default(self) -> bool:
        return self.domains is None and self.samples is None and self.seq_len is None

    @property
    def counts(self) -> tuple[int, int]:
        """Sequences, and tokens in each."""
        return (
            TEST_SEQUENCES if self.samples is None else self.samples,
            DEFAULT_LENGTH if self.seq_len is None else self.seq_len,
        )

    def require_counts(self, layout: Layout) -> None:
        require_counts(layout, *self.counts, self.seed)
        if self.domains and self.samples is not None:
            require_sequence_each(self.domains, self.samples)


class HeldOut(NamedTuple):
    sequences: Sequences
    origin: str
    proof: ContaminationCheck
    public: list[str]  # The domains whose names may be shared.


def held_out(
    model: Model, request: Request, recorded: Calibration | None, stored: SeenText | None, analysis: Sensitivity | None
) -> HeldOut:
    """`recorded` and `stored` are the checkpoint's. Given text is cut by those alone, whatever the cache holds."""
    hashes = [stored] if stored else []
    if analysis and not (stored and has_seen(stored, analysis)):
        hashes.append(SeenText.of(analysis.fitted_text))
    calibration = recorded or (analysis.facts.calibration if analysis else None) or Calibration()
    if analysis and request.is_default:
        (sequences, checked, origin), public = _test_part(model, analysis, hashes), _public_in(analysis)
    else:
        sized = request._replace(seq_len=calibration.seq_len if request.seq_len is None else request.seq_len)
        sized.require_counts(model.layout)
        if calibration.domains and request.is_default:
            warn(
                "The part of the calibration text that was set aside is not at hand, so KL is measured on other text "
                "instead. Pass --sensitivity or --text."
            )
        sequences, checked, origin = fresh_sequences(model, sized, hashes)
        public = request.public
    proof = proof_of(checked, stored)
    if not proof.proven and origin != OWN_TEXT:
        warn(proof.words)
    return HeldOut(sequences, origin, proof, public)


def _test_part(model: Model, analysis: Sensitivity, hashes: Sequence[SeenText]) -> tuple[Sequences, Sequences, str]:
    made = analysis.facts.calibration or Calibration()
    sequences = checked = analysis.text["test"]
    if absent := [name for name in made.domains if name not in sequences.domains]:
        warn(f"This analysis set aside no sequence of {brief(absent)}. To measure all, pass the files with --text.")
    origin = BUILT_IN if made.text == BUILT_IN_TEXT else None if made.domains else OWN_TEXT
    if origin == OWN_TEXT:
        drawn = held_out_draw() if made.fixed_test else Draw(0, made.seed or 0, made.text_version or 1)
        first = 0 if made.fixed_test else sum(map(len, analysis.fitted_text))
        checked = without_prompts(sequences, model, drawn.seed, drawn.version, first)
        if made.borrowed or analysis.facts.is_of_other_weights(model.source):
            origin = "the text of another analysis"
    return _unseen_part(sequences, checked, origin, hashes)


def _public_in(analysis: Sensitivity) -> list[str]:
    made = analysis.facts.calibration or Calibration()
    return (
        list(dict.fromkeys(analysis.text["test"].domains)) if made.borrowed and not made.domains else made.public or []
    )


def fresh_sequences(model: Model, request: Request, hashes: Sequence[SeenText]) -> tuple[Sequences, Sequences, str]:
    """The sequences, the part of them to hold against hashes, and their origin."""
    if request.lender:
        require_same_tokens(model, request.lender)
        return _test_part(model, request.lender, hashes)
    (count, length), domains, origin = request.counts, request.domains, None
    if domains is None:
        with suppress(TooLargeToWriteError):
            sequences = own_test_text(model, length, draw := held_out_draw(count, request.seed))
            checked = without_prompts(sequences, model, draw.seed, draw.version)
            return _unseen_part(sequences, checked, OWN_TEXT, hashes)
        domains, origin = built_in_domains(model.tokenizer), BUILT_IN
    sequences = unseen_sequences(model, domains, count, length, request.seed, hashes)
    if request.samples is not None and len(sequences) < count:
        raise WorkbenchError(
            f"The text fills {len(sequences)} sequences of {length} tokens that calibration and search did not see, "
            f"and {count} were asked for. Add text, or lower --samples or --seq-len."
        )
    return _unseen_part(sequences, sequences, origin, hashes)


def _unseen_part(
    sequences: Sequences, checked: Sequences, origin: str | None, hashes: Sequence[SeenText]
) -> tuple[Sequences, Sequences, str]:
    fresh = [index for index in range(len(sequences)) if _is_unseen(checked.take([index]), hashes)]
    if origin is None:  # Each of the user's domains counts, and the proof says if one has nothing new.
        measured = {sequences.domains[index] for index in fresh}
        fresh = sorted({*fresh, *(index for index, name in enumerate(sequences.domains) if name not in measured)})
    if len(fresh) >= FEWEST_SEQUENCES:  # Else all are measured, and the proof says what they repeat.
        drawn, sequences, checked = set(sequences.domains), sequences.take(fresh), checked.take(fresh)
        if lost := sorted(drawn - set(sequences.domains)):
            warn(f"All sequences of {', '.join(lost)} repeat text that calibration or search saw, so none is measured.")
    return sequences, checked, origin or ", ".join(dict.fromkeys(sequences.domains))


def has_seen(seen: SeenText, analysis: Sensitivity) -> bool:
    return all(overlap.seen for part in analysis.fitted_text for overlap in seen.overlaps(part))


def unseen_sequences(
    model: Model, domains: Sequence[Domain], count: int, length: int, seed: int, hashes: Sequence[SeenText] = ()
) -> Sequences:
    unseen = partial(_is_unseen, hashes=hashes)
    sequences = cut_sequences(domains, model.tokenizer, count, length, seed, unseen=unseen, processor=model.processor)
    if len(sequences) < FEWEST_SEQUENCES:
        raise WorkbenchError(
            f"The text fills {len(sequences)} sequences of {length} tokens that calibration and search did not see, "
            f"and at least {FEWEST_SEQUENCES} are needed. Add text, or lower --seq-len."
        )
    return sequences


def _is_unseen(sequence: Sequences, hashes: Sequence[SeenText]) -> bool:
    return not any(overlap.seen for seen in hashes for overlap in seen.overlaps(sequence))


def proof_of(sequences: Sequences, stored: SeenText | None) -> ContaminationCheck:
    if stored is None:
        return ContaminationCheck(doubt="no hashes of the text that the checkpoint was fitted to are at hand")
    overlaps, doubt = stored.overlaps(sequences), None
    if repeated := sum(overlap.seen for overlap in overlaps):
        doubt = f"{repeated} of its {len(sequences)} sequences repeat text that calibration or search saw"
    elif not stored.complete:
        doubt = "the checkpoint has hashes of only some of the text that calibration and search saw"
    elif sequences.tokens.shape[1] < stored.shortest_sequence:
        doubt = f"the checkpoint's hashes need sequences of at least {stored.shortest_sequence} tokens"
    matched = float(np.mean([overlap.share for overlap in overlaps])) if len(stored.hashes) else None
    return ContaminationCheck(doubt=doubt, matched=matched)
