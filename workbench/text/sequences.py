"""Equal sequences of tokens, split into parts that never share any."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, collected_notes, warn
from workbench.text.documents import POOLING, Domain, required_names, weights_of
from workbench.text.packing import PATIENCE, ImageProcessor, ImageTokens, Packer, Piece, images_in, runs
from workbench.text.turns import Chat
from workbench.util.names import brief

# What each part is for: statistics, scoring trials, confirming the winner, and the final report.
SPLITS = ("calibration", "validation", "confirmation", "test")
SUPPLEMENT = "supplement"  # A further part: the model's own text, which gptq's matrices get beside the user's.
TEST_SEQUENCES = 16
_REDRAWS = 100
_Check = Callable[["Sequences"], bool]  # Of one sequence.


@dataclass(frozen=True, eq=False)
class Sequences:
    tokens: np.ndarray  # int32 [sequences, length]
    domains: tuple[str, ...]  # Of each sequence.
    images: tuple[tuple[bytes, ...], ...] = ()  # The image files in each sequence. Empty if none has any.
    # bool [sequences, length]: false where nobody reads the logits, as in images and padding. None if all count.
    counted: np.ndarray | None = None
    weights: Mapping[str, float] = field(default_factory=dict)  # Of each domain. Empty if all sequences count alike.

    def __len__(self) -> int:
        return len(self.domains)

    @property
    def factors(self) -> np.ndarray:
        """What each sequence counts for in a mean over all of them. They average 1."""
        return sequence_factors(self.domains, self.weights)

    @property
    def mask(self) -> np.ndarray:
        """`counted`, also where all count."""
        return np.ones(self.tokens.shape, bool) if self.counted is None else self.counted

    def take(self, indices: Sequence[int]) -> "Sequences":
        images = tuple(self.images[i] for i in indices) if self.images else ()
        domains = tuple(self.domains[i] for i in indices)
        counted = None if self.counted is None else self.counted[list(indices)]
        return Sequences(self.tokens[list(indices)], domains, images if any(images) else (), counted, self.weights)

    def joined(self, other: "Sequences") -> "Sequences":
        both, counted = (self, other), None
        images: tuple[tuple[bytes, ...], ...] = ()
        if self.images or other.images:
            images = tuple(shown for x in both for shown in x.images or [()] * len(x))
        if any(x.counted is not None for x in both):
            counted = np.concatenate([x.mask for x in both])
        tokens = np.concatenate([self.tokens, other.tokens])
        return Sequences(tokens, self.domains + other.domains, images, counted, self.weights)

    def text_tokens(self, index: int) -> np.ndarray:
        """Return the tokens of one sequence, without its images and padding, which are the same tokens in
        every sequence.
        """
        return self.tokens[index] if self.counted is None else self.tokens[index][self.counted[index]]


def sequence_factors(domains: Sequence[str], weights: Mapping[str, float]) -> np.ndarray:
    """Sequences are drawn about in proportion to the weights. These make up the difference."""
    counts = Counter(domains)
    factors = np.array([weights[domain] / counts[domain] if weights else 1.0 for domain in domains])
    return factors * len(factors) / factors.sum()


def split_sizes(samples: int, held_out: int | None = None) -> dict[str, int]:
    """`held_out` asks for more sequences than usual in each of the other parts."""
    usual = min(8, max(2, samples // 4))
    held = max(usual, held_out or 0)
    return dict(zip(SPLITS, (samples, held, held, max(held, 2 * usual)), strict=True))


def split_sequences(sequences: Sequences, sizes: Mapping[str, int]) -> dict[str, Sequences]:
    """Cut sequences that take turns by domain into consecutive parts."""
    ends = itertools.accumulate(sizes.values())
    return {name: sequences.take(range(end - size, end)) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def cut_sequences(
    domains: Sequence[Domain],
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    avoid: Sequence[Sequences] = (),
    unseen: Callable[[Sequences], bool] | None = None,
    processor: ImageProcessor | None = None,
) -> Sequences:
    """Return up to `count` sequences, the domains taking turns, and at least one of each of the user's domains.

    Those that mostly repeat `avoid` are passed over, and so are those that `unseen` finds false, given one at a time.
    `processor` is None for a model that sees no images.
    """
    avoided, required = _Seen(avoid), required_names(domains)

    def wanted(one: Sequences) -> bool:
        # Not "any", since every chat shares its template's words.
        return avoided.share_of(one) <= 1 / 4 and (not unseen or unseen(one))

    _check_images(domains, processor)
    for strict in (True, False):
        supply = _Supply(domains, tokenizer, processor, length, seed, strict, wanted)
        (sequences,) = supply.deal([max(count, len(required))])
        if not (absent := _absent(required, [sequences])) and len(sequences) >= min(count, 2):
            break
    if absent and len(sequences):
        raise WorkbenchError(
            f"Every domain must be measured, and there is no sequence of {length} tokens in {brief(absent)} that "
            f"calibration and search did not see and no other domain has. Add text, lower --seq-len, or {POOLING}."
        )
    supply.warn_of_losses()
    return sequences


def split_text(
    domains: Sequence[Domain],
    tokenizer: Any,
    plans: int | Sequence[Mapping[str, int]],
    length: int,
    seed: int,
    processor: ImageProcessor | None = None,
    unseen_by: Callable[[Sequence[Sequences]], _Check] | None = None,
    test: Sequences | None = None,
) -> dict[str, Sequences]:
    """Split by the first of the `plans` of sizes that the text fills, or by the usual one for a number of samples.

    Each of the user's domains is in every part. No sequence occurs twice. Passages do only if the text is too short
    otherwise, and then a note says so. `unseen_by` takes the other parts, and gives the check that a sequence of the
    test part must pass to be measured. A `test` part that is given is kept, and the others keep clear of it.
    """
    required = required_names(domains)
    plans = [split_sizes(plans, len(required))] if isinstance(plans, int) else plans
    require_sequence_each(domains, plans[0]["calibration"])
    _check_images(domains, processor)
    attempts = (*((plan, True) for plan in plans), (plans[-1], False))
    # Sequences are reserved only if a domain would run out. Stored studies are named after those of the plain deal.
    for (sizes, strict), reserved in itertools.product(attempts, [[], required] if domains[1:] else [[]]):
        sizes = {name: size for name, size in sizes.items() if test is None or name != "test"}
        samples, needed = sizes["calibration"], sum(sizes.values())
        supply = _Supply(domains, tokenizer, processor, length, seed, strict)
        if test:
            supply.avoid(test, unseen_by([test]) if unseen_by and strict else None)
        parts = supply.deal(list(sizes.values()) if reserved or weights_of(domains) else [needed], reserved)
        if (found := sum(map(len, parts))) == needed:
            splits = dict(zip(sizes, parts, strict=True)) if len(parts) > 1 else split_sequences(parts[0], sizes)
            if not _absent(required, splits.values()):
                break
    else:
        if reserved and (absent := _absent(required, parts)):
            raise WorkbenchError(
                f"Every domain needs {len(SPLITS)} sequences of {length} tokens that no other has, for calibration, "
                f"search and evaluation, and there are fewer in {brief(absent)}. Add text, lower --seq-len, or "
                f"{POOLING}."
            )
        found, needed = (count + len(test or ()) for count in (found, needed))
        raise WorkbenchError(
            f"The text fills {found} {'different ' * supply.met_copies}sequences of {length} tokens, and {needed} are "
            f"needed: {samples} to calibrate and {needed - samples} held out. Add text, or lower --samples or "
            "--seq-len."
        )
    if not strict:
        warn(
            "The text repeats itself so much that its held-out sequences share passages or images with those for "
            "calibration, so figures on them will flatter. Add text that differs more, or lower --samples."
        )
    if test:
        splits["test"] = test
    elif unseen_by and required[1:]:
        unseen = unseen_by([sequences for name, sequences in splits.items() if name != "test"])
        splits["test"] = supply.with_one_of_each(splits["test"], unseen)
    supply.warn_of_losses()
    return splits


def fixed_test_part(
    domains: Sequence[Domain],
    tokenizer: Any,
    length: int,
    processor: ImageProcessor | None,
    unseen_by: Callable[[Sequence[Sequences]], _Check],
) -> Sequences | None:
    """Return the test part that depends on the text alone, or None if the text is too short for any split.

    It is that of seed 0, and of the largest of the usual splits that the text fills.
    """
    count = len(required_names(domains))
    plans = [split_sizes(max(samples, count), count) for samples in (2 * TEST_SEQUENCES, 16, 8, 4, 2, 1)]
    with suppress(WorkbenchError), collected_notes():  # The split that follows gives them.
        return split_text(domains, tokenizer, plans, length, 0, processor, unseen_by)["test"]
    return None


def require_sequence_each(domains: Sequence[Domain], samples: int) -> None:
    if samples < (count := len(required_names(domains))):
        raise WorkbenchError(
            f"The text has {count} domains, and {samples} samples would leave some out. Use --samples {count} or "
            f"more, or {POOLING}."
        )


def _absent(names: Sequence[str], parts: Iterable[Sequences]) -> list[str]:
    """Return the domains that a part lacks."""
    everywhere = set(names).intersection(*(part.domains for part in parts))
    return [name for name in names if name not in everywhere]


def _check_images(domains: Sequence[Domain], processor: ImageProcessor | None) -> None:
    """All rows, so that an error does not depend on which are drawn."""
    for domain in domains:
        chats = [chat for chat in domain.documents if isinstance(chat, Chat) and chat.images]
        if chats and not processor:
            warn(
                f"This model reads no images, so those in {len(chats):,} rows of {domain.name} are left out, and "
                "only the text of those rows is used."
            )
            continue
        for chat in chats:
            for image in chat.images:
                image.locate(chat.place)


class _Seen:
    def __init__(self, parts: Sequence[Sequences] = ()) -> None:
        self._known: set[Any] = set()
        for sequences in parts:
            self.add(sequences)

    def add(self, sequences: Sequences) -> None:
        for index in range(len(sequences)):
            self._known.update(runs(sequences.text_tokens(index).tolist()))
        self._known.update(*sequences.images)

    def share_of(self, one: Sequences) -> float:
        """How much of a sequence is known. The same words about a new image are new."""
        if one.images:
            return float(not self._known.isdisjoint(one.images[0]))
        return sum(run in self._known for run in runs(one.tokens[0].tolist())) / one.tokens.size


class _Supply:
    """Different sequences of each domain. If `strict`, none that mostly repeats earlier ones."""

    def __init__(
        self,
        domains: Sequence[Domain],
        tokenizer: Any,
        processor: ImageProcessor | None,
        length: int,
        seed: int,
        strict: bool,
        wanted: Callable[[Sequences], bool] = lambda _: True,
    ) -> None:
        self._packer = Packer(tokenizer, processor, length, seed, trims_repeats=strict)
        self._length, self._strict, self._wanted = length, strict, wanted
        self._padding = getattr(tokenizer, "eos_token_id", None) or 0
        self._weights, self._seen, self._drawn = weights_of(domains), _Seen(), set[Any]()
        self._streams = {domain.name: self._stream(domain) for domain in domains}
        self.met_copies = False

    def avoid(self, part: Sequences, wanted: _Check | None) -> None:
        """Give no copy of these sequences, and only those that are `wanted`."""
        shown = {file for files in part.images for file in files}

        def is_other(one: Sequences) -> bool:
            is_copy = not shown.isdisjoint(one.images[0]) if one.images else (part.tokens == one.tokens).all(1).any()
            return not is_copy and (wanted is None or wanted(one))

        self._wanted = is_other

    def deal(self, sizes: Sequence[int], reserved: Sequence[str] = ()) -> list[Sequences]:
        """Fill the parts side by side, after each has been given one sequence of every `reserved` domain."""
        parts = [[one for name in reserved if (one := next(self._streams[name], None))] for _ in sizes]
        counts = [Counter(one.domains[0] for one in part) for part in parts]
        while self._streams and (unfilled := [i for i, size in enumerate(sizes) if len(parts[i]) < size]):
            index = min(unfilled, key=lambda i: len(parts[i]) / sizes[i])
            # Each domain's first sequence comes before any one's second, the heaviest first.
            weights = {name: self._weights.get(name, 1) for name in self._streams}
            name = min(weights, key=lambda name: (counts[index][name] / weights[name], -weights[name]))
            if one := next(self._streams[name], None):
                parts[index].append(one)
                counts[index][name] += 1
            else:
                del self._streams[name]
        return [self._stacked(part) for part in parts]

    def with_one_of_each(self, part: Sequences, wanted: Callable[[Sequences], bool]) -> Sequences:
        """Return `part` with a sequence drawn again for each domain that has no `wanted` one."""
        ones = [part.take([index]) for index in range(len(part))]
        for name, stream in self._streams.items():
            if not any(wanted(one) for one in ones if one.domains[0] == name):
                index = part.domains.index(name)
                ones[index] = next(filter(wanted, itertools.islice(stream, _REDRAWS)), ones[index])
        return self._stacked(ones)

    def warn_of_losses(self) -> None:
        for kind, place in self._packer.lost.items():
            warn(f"The model's chat template leaves out {kind}, as in {place}. The rest of such rows is used.")

    def _stream(self, domain: Domain) -> Iterator[Sequences]:
        repeats = 0
        for row in self._packer.rows(domain.documents):
            one, is_copy = self._sequence(row, domain.name), tuple(row) in self._drawn
            self.met_copies |= is_copy
            if is_copy or (self._strict and self._seen.share_of(one) > 1 / 2):
                if (repeats := repeats + 1) > PATIENCE:
                    return
            elif self._wanted(one):
                repeats = 0
                self._drawn.add(tuple(row))
                self._seen.add(one)
                yield one

    def _sequence(self, row: Piece, domain: str) -> Sequences:
        if not (images := images_in(row)):
            return Sequences(np.array([row], np.int32), (domain,))
        spans = [item.tokens if isinstance(item, ImageTokens) else (item,) for item in row]
        tokens = [token for span in spans for token in span]
        is_text = np.repeat([isinstance(item, int) for item in row], list(map(len, spans)))
        short = self._length - len(tokens)
        text = np.array([*is_text, *[False] * short, not short])
        files = (tuple(image.file for image in images),)
        padded = np.array([tokens + [self._padding] * short], np.int32)
        return Sequences(padded, (domain,), files, (text[:-1] & text[1:])[None])

    def _stacked(self, ones: Sequence[Sequences]) -> Sequences:
        tokens = np.array([one.tokens for one in ones], np.int32).reshape(-1, self._length)
        domains = tuple(one.domains[0] for one in ones)
        if not any(one.images for one in ones):
            return Sequences(tokens, domains, weights=self._weights)
        counted = np.concatenate([x.mask for x in ones])
        return Sequences(tokens, domains, tuple(x.images[0] if x.images else () for x in ones), counted, self._weights)
