"""The text to evaluate on, and the proof that the checkpoint was not fitted to it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, warn
from workbench.evaluation.report import BUILT_IN, OWN_TEXT, ContaminationCheck
from workbench.model.memory import require_counts
from workbench.model.model import Model
from workbench.model.sampling import TooLargeToWriteError, generate_calibration_text, without_prompts
from workbench.recipe.provenance import BUILT_IN_TEXT, Calibration
from workbench.sensitivity.table import Sensitivity
from workbench.text.documents import Domain, built_in_domains, public_names
from workbench.text.prompts import OWN_TEXT_VERSION
from workbench.text.seen import SeenText
from workbench.text.windows import Windows, cut_windows, require_window_each
from workbench.util.names import brief

DEFAULT_WINDOWS, DEFAULT_LENGTH = 16, 256
FEWEST_WINDOWS = 2  # For an interval.
_FRESH_SEEDS = 1_000_003  # Own text from these seeds is not the text of any likely calibration.


class Request(NamedTuple):
    """What the user asked to measure on."""

    domains: list[Domain] | None
    samples: int | None
    seq_len: int | None
    seed: int

    @property
    def is_default(self) -> bool:
        return self.domains is None and self.samples is None and self.seq_len is None

    @property
    def counts(self) -> tuple[int, int]:
        """Windows, and tokens in each."""
        return (
            DEFAULT_WINDOWS if self.samples is None else self.samples,
            DEFAULT_LENGTH if self.seq_len is None else self.seq_len,
        )

    def require_counts(self, layout: Layout) -> None:
        require_counts(layout, *self.counts, self.seed)
        if self.domains and self.samples is not None:
            require_window_each(self.domains, self.samples)


class HeldOut(NamedTuple):
    windows: Windows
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
        made = analysis.facts.calibration or Calibration()
        windows = checked = analysis.text["test"]
        if absent := [name for name in made.domains if name not in windows.domains]:
            warn(f"This analysis set aside no window of {brief(absent)}. To measure all, pass the files with --text.")
        public = made.public or []
        origin = BUILT_IN if made.text == BUILT_IN_TEXT else None if made.domains else OWN_TEXT
        if origin == OWN_TEXT:
            first = sum(map(len, analysis.fitted_text))
            checked = without_prompts(windows, model, made.seed or 0, made.text_version or 1, first)
        windows, checked, origin = _unseen_part(windows, checked, origin, hashes)
    else:
        sized = request._replace(seq_len=calibration.seq_len if request.seq_len is None else request.seq_len)
        sized.require_counts(model.layout)
        if calibration.domains and request.is_default:
            warn(
                "The part of the calibration text that was set aside is not at hand, so KL is measured on other text "
                "instead. Pass --sensitivity or --text."
            )
        windows, checked, origin = fresh_windows(model, sized, hashes)
        public = public_names(request.domains or ())
    proof = proof_of(checked, stored)
    if not proof.proven and origin != OWN_TEXT:
        warn(proof.words)
    return HeldOut(windows, origin, proof, public)


def fresh_windows(model: Model, request: Request, hashes: Sequence[SeenText]) -> tuple[Windows, Windows, str]:
    """The windows, the part of them to hold against hashes, and their origin."""
    (count, length), domains, origin = request.counts, request.domains, None
    if domains is None:
        with suppress(TooLargeToWriteError):
            windows = generate_calibration_text(model, count, length, _FRESH_SEEDS + request.seed)
            checked = without_prompts(windows, model, _FRESH_SEEDS + request.seed, OWN_TEXT_VERSION)
            return _unseen_part(windows, checked, OWN_TEXT, hashes)
        domains, origin = built_in_domains(model.tokenizer), BUILT_IN
    windows = unseen_windows(model, domains, count, length, request.seed, hashes)
    if request.samples is not None and len(windows) < count:
        raise WorkbenchError(
            f"The text fills {len(windows)} windows of {length} tokens that calibration and search did not see, "
            f"and {count} were asked for. Add text, or lower --samples or --seq-len."
        )
    return _unseen_part(windows, windows, origin, hashes)


def _unseen_part(
    windows: Windows, checked: Windows, origin: str | None, hashes: Sequence[SeenText]
) -> tuple[Windows, Windows, str]:
    fresh = [index for index in range(len(windows)) if _is_unseen(checked.take([index]), hashes)]
    if origin is None:  # Each of the user's domains counts, and the proof says if one has nothing new.
        measured = {windows.domains[index] for index in fresh}
        fresh = sorted({*fresh, *(index for index, name in enumerate(windows.domains) if name not in measured)})
    if len(fresh) >= FEWEST_WINDOWS:  # Else all are measured, and the proof says what they repeat.
        drawn, windows, checked = set(windows.domains), windows.take(fresh), checked.take(fresh)
        if lost := sorted(drawn - set(windows.domains)):
            warn(f"All windows of {', '.join(lost)} repeat text that calibration or search saw, so none is measured.")
    return windows, checked, origin or ", ".join(dict.fromkeys(windows.domains))


def has_seen(seen: SeenText, analysis: Sensitivity) -> bool:
    return all(overlap.seen for part in analysis.fitted_text for overlap in seen.overlaps(part))


def unseen_windows(
    model: Model, domains: Sequence[Domain], count: int, length: int, seed: int, hashes: Sequence[SeenText] = ()
) -> Windows:
    unseen = partial(_is_unseen, hashes=hashes)
    windows = cut_windows(domains, model.tokenizer, count, length, seed, unseen=unseen, processor=model.processor)
    if len(windows) < FEWEST_WINDOWS:
        raise WorkbenchError(
            f"The text fills {len(windows)} windows of {length} tokens that calibration and search did not see, "
            f"and at least {FEWEST_WINDOWS} are needed. Add text, or lower --seq-len."
        )
    return windows


def _is_unseen(window: Windows, hashes: Sequence[SeenText]) -> bool:
    return not any(overlap.seen for seen in hashes for overlap in seen.overlaps(window))


def proof_of(windows: Windows, stored: SeenText | None) -> ContaminationCheck:
    if stored is None:
        return ContaminationCheck(doubt="no hashes of the text that the checkpoint was fitted to are at hand")
    overlaps, doubt = stored.overlaps(windows), None
    if repeated := sum(overlap.seen for overlap in overlaps):
        doubt = f"{repeated} of its {len(windows)} windows repeat text that calibration or search saw"
    elif not stored.complete:
        doubt = "the checkpoint has hashes of only some of the text that calibration and search saw"
    elif windows.tokens.shape[1] < stored.shortest_window:
        doubt = f"the checkpoint's hashes need windows of at least {stored.shortest_window} tokens"
    matched = float(np.mean([overlap.share for overlap in overlaps])) if len(stored.hashes) else None
    return ContaminationCheck(doubt=doubt, matched=matched)
