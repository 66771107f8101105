"""The result of `compare`. KL is kept by sequence, so that any two checkpoints can be paired."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import pydantic

from workbench.errors import WorkbenchError, warn
from workbench.evaluation.measurement import Behaviour, Interval, Measurement, behaviour_table, kl_by_domain, perplexity
from workbench.evaluation.report import BUILT_IN, OWN_TEXT, ContaminationCheck, SourceId, shared_text
from workbench.recipe.provenance import LOCAL_MODEL
from workbench.targets.layer_map import validated
from workbench.util.console import HtmlRepr, Table, html_document, nats, paragraphs, size_text, visible
from workbench.util.files import PathLike, as_path, read_json_object, require_format, write_json, write_text

if TYPE_CHECKING:
    import pandas as pd

FORMAT, FORMAT_VERSION = "workbench-comparison", 2
SOURCE = "16-bit source"
_WITHHELD = "The cause is not shown, since it may name a local file."
_Finite = pydantic.FiniteFloat
# A file's name that is made of these words says how it was quantized, and nothing of the user.
_FORMAT_WORD = re.compile(
    r"w\d{1,2}(a\d{1,2})?|(i?q|g|int|b?f|(nv|mx)?fp)?\d{1,3}(bits?|bpw|mb|gb)?|[ksml]|x{1,2}[sl]|nl|bits?|gguf|mlx|awq|gptq|rtn|"
    r"autoround|compressed|tensors|modelopt|mixed|uniform|model|ours|theirs",
    re.IGNORECASE,
)


class WorstToken(pydantic.BaseModel, frozen=True):
    """A place where a checkpoint's prediction is furthest from the source's."""

    kl: _Finite
    domain: str
    context: str  # The text before the token.
    source_token: str  # The most likely one.
    source_probability: _Finite
    token: str
    probability: _Finite


class Entry(Measurement, frozen=True):
    """A checkpoint in a comparison."""

    format: str
    decoded: bool  # False: transformers ran it.
    kl_by_position: list[_Finite]
    worst: list[WorstToken]
    generations: list[str]  # Of each prompt.
    held_out: ContaminationCheck
    recipe: str | None = None  # A hash of it, if the checkpoint is ours.
    checkpoint_hash: str | None = None  # Of the files that were measured. None for a recipe. Version 1 has none.
    series: str | None = None  # The name under which it was given in a list.
    settings: dict[str, str | int | None] = pydantic.Field(default_factory=dict)  # Of its recipe.

    @property
    def in_memory(self) -> bool:
        return self.checkpoint_hash is None and bool(self.settings)

    def worst_table(self) -> Table:
        rows = [
            (
                *(x.domain, f"…{visible(x.context)}", f"“{visible(x.source_token)}” {x.source_probability:.0%}"),
                *(f"“{visible(x.token)}” {x.probability:.0%}", nats(x.kl)),
            )
            for x in self.worst
        ]
        return Table(("text", "context", "the source's likeliest token", "this file's", "KL"), rows, range(4))


class Comparison(pydantic.BaseModel, HtmlRepr, frozen=True):
    """Checkpoints of one model on the same tokens, the lowest KL first. `refused` has the others, with causes."""

    model: str
    fingerprint: str
    weights: pydantic.PositiveInt  # Of the source, in the parts that all checkpoints have.
    text: str
    seq_len: pydantic.PositiveInt
    tokens: pydantic.PositiveInt
    domains: list[str] = pydantic.Field(min_length=1)  # Of each sequence.
    domain_weights: dict[str, Annotated[float, pydantic.Field(gt=0, lt=1e30)]]
    positions: list[tuple[int, int]]  # The first and last of each band of `kl_by_position`, counted from 1.
    device: str
    noise_floor: _Finite
    source_loss: list[float]
    prompts: list[str]
    source_generations: list[str]
    entries: list[Entry] = pydantic.Field(min_length=1)
    refused: dict[str, str]
    # Version 1 has none of the rest.
    content_hash: str | None = None
    source_behaviour: Behaviour | None = None
    left_out: list[str] = []  # The parts of the model that no size counts, since some checkpoints lack them.
    public: list[str] = []  # The names, prompts and causes that hold nothing of the user's text or paths.

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        lists = [self.source_loss, *(values for x in self.entries for values in (x.kl, x.top1, x.loss))]
        written = [self.source_generations, *(entry.generations for entry in self.entries)]
        pairs = (
            (lists, self.domains),
            (written, self.prompts),
            ([x.kl_by_position for x in self.entries], self.positions),
        )
        if any(len(values) != len(like) for found, like in pairs for values in found):
            raise ValueError("its lists differ in length")
        if self.domain_weights and not self.domain_weights.keys() >= set(self.domains):
            raise ValueError("a domain has no weight")
        return self

    @property
    def measured_on(self) -> str:
        origin = "that the source model sampled itself" if self.text == OWN_TEXT else f"of {self.text}"
        return f"{self.tokens:,} tokens {origin}"

    @property
    def caveats(self) -> list[str]:
        """Sentences on what the figures rest on."""
        words = [
            f"All files saw {len(self.domains)} sequences of {self.seq_len} tokens, in float32 on {self.device}, "
            f"with a noise floor of {self.noise_floor:.1e} nats per token."
        ]
        if run := [entry.name for entry in self.entries if not entry.decoded]:
            words.append(f"transformers ran {', '.join(run)}; the weights of any other file were decoded.")
        if unwritten := dict.fromkeys(entry.series or entry.name for entry in self.entries if entry.in_memory):
            words.append(f"Rounded in memory, and sized as files would be: {', '.join(unwritten)}.")
        if self.left_out:
            words.append(f"All sizes are without the {' and the '.join(self.left_out)}, which some files lack.")
        if self.source_behaviour:
            words.append(self.source_behaviour.words)
        if doubted := [entry.name for entry in self.entries if not entry.held_out.proven]:
            words.append(f"We could not check that the test text was not used to calibrate {', '.join(doubted)}.")
        return words

    @property
    def source_id(self) -> SourceId:
        return SourceId(fingerprint=self.fingerprint, content_hash=self.content_hash)

    def for_sharing(self) -> "Comparison":
        """Return it without the user's text and prompts, and without the names of local folders and files."""
        text, domains = shared_text(self.text, self.domains, self.public)
        names: dict[str, str] = {}
        for number, name in enumerate([*(entry.name for entry in self.entries), *self.refused], 1):
            is_public = name in self.public or all(map(_FORMAT_WORD.fullmatch, re.split(r"[-_. ]+", name)))
            names[name] = name if is_public else f"checkpoint {number}" + " (refused)" * (name in self.refused)
        prompts = [place for place, prompt in enumerate(self.prompts) if prompt in self.public]
        entries = [
            entry.model_copy(
                update={
                    "name": names[entry.name],
                    "worst": entry.worst if self.text in (OWN_TEXT, BUILT_IN) else [],
                    "generations": [entry.generations[place] for place in prompts],
                }
            )
            for entry in self.entries
        ]
        causes = {names[name]: cause if cause in self.public else _WITHHELD for name, cause in self.refused.items()}
        shared = {
            "model": self.model if self.content_hash or "/" in self.model else LOCAL_MODEL,
            "text": text,
            "domains": [domains[name] for name in self.domains],
            "domain_weights": {domains[name]: x for name, x in self.domain_weights.items() if name in domains},
            "prompts": [self.prompts[place] for place in prompts],
            "source_generations": [self.source_generations[place] for place in prompts],
            "entries": entries,
            "refused": causes,
        }
        placeholders = (new for old, new in (*names.items(), *domains.items()) if old != new)
        return self.model_copy(update=shared | {"public": [*self.public, *placeholders]})

    def interval(self, entry: Entry, domain: str | None = None) -> Interval:
        return self._mean(entry.kl, domain).from_zero()

    def _mean(self, values: Sequence[float] | np.ndarray, domain: str | None = None) -> Interval:
        return Interval.weighted(values, self.domains, self.domain_weights, domain)

    def difference(self, name: str, other: str) -> Interval:
        """One checkpoint's KL minus another's, paired by sequence.

        Args:
            name: As the table has it.
            other: The one to subtract. Above zero, it is the better one.

        Returns:
            The `.mean` in nats per token, with the `.low` and `.high` ends of its 95% interval.

        Raises:
            WorkbenchError: If a name is not in the table.

        Example:
            >>> comparison.difference("w4a16", "w8a16").low > 0
            True
        """
        known = {entry.name: entry.kl for entry in self.entries}
        for absent in {name, other} - known.keys():
            raise WorkbenchError(f"{absent!r} was not compared. Use one of {', '.join(known)}.")
        return self._mean(np.subtract(known[name], known[other]))

    def beaten_by(self, entry: Entry) -> str | None:
        """The best file that is no larger and measurably closer to the source."""
        rivals = (
            x.name for x in self.entries if x.bytes <= entry.bytes and self.difference(entry.name, x.name).low > 0
        )
        return next(rivals, None)

    def rows(self, domain: str | None = None) -> list[dict[str, Any]]:
        rows = []
        for above, entry in zip((None, *self.entries), self.entries, strict=False):
            gap = self._mean(np.subtract(entry.kl, above.kl), domain) if above else (None,) * 3
            row: dict[str, Any] = {"name": entry.name, "format": entry.format, "domain": domain or "all"}
            row |= {"bytes": entry.bytes, "file_bpw": 8 * entry.bytes / self.weights}
            row |= dict(zip(("kl", "kl_low", "kl_high"), self.interval(entry, domain), strict=True))
            row |= dict(zip(("gap", "gap_low", "gap_high"), gap, strict=True))
            row |= {"top1": self._mean(entry.top1, domain).mean, "perplexity": self.perplexity(entry.loss, domain)}
            overall = {"kl_p99": entry.kl_p99, "beaten_by": self.beaten_by(entry), **entry.behaviour_figures}
            rows.append(row if domain else row | overall)
        return rows

    def perplexity(self, loss: Sequence[float], domain: str | None = None) -> float:
        return perplexity(loss, self.domains, self.domain_weights, domain)

    def to_frame(self, by_domain: bool = False) -> "pd.DataFrame":
        """One row for each checkpoint, the lowest KL first.

        `kl` and its 95% interval are in nats per token. `gap` is the KL minus the row above, paired by sequence.
        `beaten_by` names the best file that is no larger and measurably closer to the source. The members of a series
        share its `name`, and `label` tells them apart. `agreed_tokens` is how long greedy answers follow the source's,
        and `runaway_share` the share of them that loop or never stop. Further columns have each recipe's settings.

        Args:
            by_domain: Give those rows for each kind of text.

        Example:
            >>> list(comparison.to_frame()["name"])
            ['w8a16', 'w4a16']
        """
        import pandas as pd

        rows, entries = [], {entry.name: entry for entry in self.entries}
        for row in (row for own in (dict.fromkeys(self.domains) if by_domain else [None]) for row in self.rows(own)):
            entry = entries[row["name"]]
            names = {"name": entry.series or entry.name, "label": entry.name}
            rows.append(row | names | entry.settings | {"model": self.model, "text": self.text})
        return pd.DataFrame(rows)

    def to_json(self) -> dict[str, Any]:
        """A summary by name. `save` writes everything."""
        results = {row["name"]: row for row in self.rows()}
        return {
            "model": self.model,
            "text": self.text,
            "tokens": self.tokens,
            "results": results,
            "refused": self.refused,
        }

    def save(self, path: PathLike, *, include_private: bool = False) -> Path:
        """Write it as JSON, or as one page with its plots if the name ends in .html.

        Args:
            path: The file to write. It appears whole or not at all.
            include_private: Keep the passages of your text, your prompts, and the names of local files and folders.

        Raises:
            WorkbenchError: If `path` cannot be written.

        Example:
            >>> comparison.save("out/comparison.json").name
            'comparison.json'
        """
        is_page = (path := as_path(path)).suffix.lower() in (".html", ".htm")
        # Version 1 does not say what is public, so sharing it would lose its names, and this may be its only file.
        saved = self if include_private or (self.content_hash is None and not is_page) else self.for_sharing()
        if is_page:
            write_text(path, html_document(saved))
        else:
            write_json(path, {"format": FORMAT, "format_version": FORMAT_VERSION, **saved.model_dump()})
        if saved != self:
            warn(f"{path} holds none of your text, prompts or local names. To keep them, pass --include-private.")
        return path

    @classmethod
    def load(cls, path: "Comparison | PathLike") -> "Comparison":
        """Read a comparison. This needs neither model nor checkpoints.

        Args:
            path: A JSON file that `save` or `workbench compare --out` wrote.

        Raises:
            WorkbenchError: If it is absent or damaged, or has a newer format version.

        Example:
            >>> wb.Comparison.load(comparison.save("out/comparison.json")) == comparison
            True
        """
        if isinstance(path, Comparison):
            return path
        data = read_json_object(path := as_path(path, "the result of `compare` or its file"))
        require_format(data, FORMAT, FORMAT_VERSION, path)
        return validated(cls, data, path)

    def ranking_table(self) -> Table:
        rows = [
            (
                *(row["name"], row["format"], size_text(row["bytes"]), Interval.in_row(row, "kl").text()),
                *("" if row["gap"] is None else Interval.in_row(row, "gap").text("+"), f"{row['top1']:.1%}"),
                *(f"{row['perplexity']:.2f}", row["beaten_by"] or ""),
            )
            for row in self.rows()
        ]
        figures = "KL [95% interval]", "minus the row above [95%, paired]", "same top token", "perplexity"
        return Table(("file", "format", "size", *figures, "beaten, at no larger size, by"), rows, (0, 1, 7))

    def behaviour_table(self) -> Table:
        return behaviour_table({SOURCE: self.source_behaviour} | {x.name: x.behaviour for x in self.entries})

    def generation_tables(self) -> list[Table]:
        """Return a table of answers for each prompt."""
        written = [(SOURCE, self.source_generations), *((x.name, x.generations) for x in self.entries)]
        return [
            Table(("file", visible(prompt)), [(name, visible(own[place])) for name, own in written], (0, 1))
            for place, prompt in enumerate(self.prompts)
        ]

    def __repr__(self) -> str:
        return paragraphs(
            f"{self.model}: measured on {self.measured_on}",
            self.ranking_table(),
            "\n".join(self.caveats),
            kl_by_domain(self.entries, self.domains),
            self.behaviour_table(),
            "\n".join(f"Refused {name}: {cause}" for name, cause in self.refused.items()),
        )

    __str__ = __repr__
