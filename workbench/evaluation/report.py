"""The report: quality of a checkpoint and its baselines, kept by sequence so that comparisons are paired."""

import math
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pydantic

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.evaluation.measurement import Interval, Measurement, behaviour_table, kl_by_domain, perplexity
from workbench.recipe.baselines import SAME_SIZE, largest_rival
from workbench.recipe.provenance import LOCAL_MODEL, described, shared_names
from workbench.recipe.recipe import Recipe, serve_line
from workbench.runtime.stages import Stage, stage_table
from workbench.schemes.roundings import rounding_named
from workbench.searching.result import wider_menu_words
from workbench.targets.layer_map import validated
from workbench.util.console import HtmlRepr, Table, nats, paragraphs, size_text
from workbench.util.files import PathLike, as_path, read_json_object, require_format, strict_json, write_text
from workbench.writer.applied import for_sharing

if TYPE_CHECKING:
    import pandas as pd

FORMAT, FORMAT_VERSION = "workbench-report", 3
REPORT_FILE = "report.json"
CHECKPOINT, RECIPE = "this checkpoint", "this recipe"
OWN_TEXT, BUILT_IN = "the model's own text", "the workbench's built-in text"
_TIE = "no measurable gain"
_FEW_TOKENS = 2000
_ABOVE_NOISE = 10  # A KL of fewer noise floors than this is mostly noise.

_Finite = pydantic.FiniteFloat


class Quality(Measurement, frozen=True):
    """The source, the checkpoint or a baseline in a report."""

    bpw: float
    kl_p99_by_domain: dict[str, _Finite]
    predicted_kl: float | None = None
    group_sizes: list[int] | None = None  # Version 1 has none.
    bytes_per_token: pydantic.NonNegativeInt | None = None  # Of weights that generating one token reads.
    needs: str | None = None  # What it asks of a runtime beyond the target's default menu. Version 2 has none.

    @property
    def groups(self) -> str:
        if self.group_sizes is None:
            return "not recorded"
        return ", ".join("a whole row" if size == -1 else str(size) for size in self.group_sizes) or "none"


class ContaminationCheck(pydantic.BaseModel, frozen=True):
    """Whether the checkpoint's own hashes show that it was not fitted to the text."""

    doubt: str | None = None  # Why they do not.
    matched: _Finite | None = None  # The share of tokens that match them. None if there are no hashes.

    @property
    def proven(self) -> bool:
        return self.doubt is None

    @property
    def words(self) -> str:
        if not self.proven:
            return f"We could not check that the test text was not used for calibration: {self.doubt}."
        if self.matched is None:
            return "The checkpoint was made without any calibration text."
        return "The test text was not used for calibration or search."


class Conditions(pydantic.BaseModel, frozen=True):
    """How the figures were measured."""

    device: str
    precision: str  # Of the passes.
    noise_floor: _Finite  # Nats per token.
    tokens: pydantic.NonNegativeInt  # That KL was taken at: not those of images, padding or long prompts.
    checkpoint_dtype: str  # What loaders run it in.
    held_out: ContaminationCheck
    decoded: bool = True  # False: transformers ran the checkpoint. Version 2 has none.


class SourceId(pydantic.BaseModel, frozen=True):
    """A model's weights and config, by content. The same model in memory and in a folder shares only the second."""

    fingerprint: str | None = None
    content_hash: str | None = None

    def matches(self, other: "SourceId") -> bool:
        return any(value is not None and value == getattr(other, key) for key, value in self)


def shared_text(text: str, domains: Sequence[str], public: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the description of a text and the names of its domains, without those of local files."""
    names = shared_names(domains, domains if text in (OWN_TEXT, BUILT_IN) else public)
    return text if all(name == shared for name, shared in names.items()) else described(names.values()), names


class _File(pydantic.BaseModel):
    """The keys in the file. Those of Quality are stored too."""

    model: str
    checkpoint: str | None = pydantic.Field(None, pattern=r"^[^\x00]*$")
    text: str
    seq_len: int
    domains: list[str] = pydantic.Field(min_length=1)
    source: Quality
    results: list[Quality] = pydantic.Field(min_length=1)
    tasks: dict[str, dict[str, dict[str, float]]]
    recipe: dict[str, Any]
    layout: dict[str, Any]
    conditions: Conditions | None = None
    domain_weights: dict[str, Annotated[float, pydantic.Field(gt=0, lt=1e30)]] = {}
    source_id: SourceId = SourceId()
    checkpoint_hash: str | None = None
    public: list[str] = []
    tasks_in_chat: bool = False
    stages: list[Stage] = []
    wider_menu_ratio: _Finite | None = None


@dataclass(frozen=True, repr=False)
class Report(HtmlRepr):
    model: str
    place: Path | None  # Of the checkpoint. None if a recipe was measured in memory.
    recipe: Recipe
    layout: Layout
    text: str  # Where the text came from.
    seq_len: int
    domains: Sequence[str]  # Of each sequence.
    source: Quality
    results: Sequence[Quality]  # The checkpoint, then its baselines.
    tasks: Mapping[str, Mapping[str, Mapping[str, float]]] = field(default_factory=dict)  # task, metric, model
    conditions: Conditions | None = None  # Version 1 has none.
    domain_weights: Mapping[str, float] = field(default_factory=dict)  # Empty if all sequences count alike.
    # Versions 1 and 2 have none of the rest.
    source_id: SourceId = field(default_factory=SourceId)
    checkpoint_hash: str | None = None  # Of the files that were measured.
    public: Sequence[str] = ()  # The names of the model and of domains, if they are not those of local files.
    tasks_in_chat: bool = False  # Whether the tasks were put to the model in its chat template.
    stages: Sequence[Stage] = ()  # Of the `run` that made it.
    wider_menu_ratio: float | None = None  # The KL that `run` estimated for `--bits all`, over that for its menu.

    def for_sharing(self) -> "Report":
        """Return it without the names of local folders and files."""
        text, names = shared_text(self.text, self.domains, self.public)
        model = self.model if self.model in self.public or "/" in self.model else LOCAL_MODEL

        def renamed(values: Mapping[str, float]) -> dict[str, float]:
            return {shared: values[name] for name, shared in names.items() if name in values}

        source, *results = (
            result.model_copy(update={"kl_p99_by_domain": renamed(result.kl_p99_by_domain)})
            for result in (self.source, *self.results)
        )
        return replace(
            self, model=model, recipe=for_sharing(self.recipe), layout=replace(self.layout, name=model), text=text,
            domains=[names[name] for name in self.domains], domain_weights=renamed(self.domain_weights), source=source,
            results=results,
        )  # fmt: skip

    @property
    def checkpoint(self) -> Path:
        if self.place is None:
            raise WorkbenchError(
                "This report is of a recipe that was measured in memory, and has no checkpoint. "
                "Write one with `quantize`, and evaluate that."
            )
        return self.place

    @property
    def kl(self) -> float:
        """The checkpoint's mean KL from the source, in nats per token."""
        return self.interval(self.results[0]).mean

    @property
    def rounding(self) -> str | None:
        """The rounding, or None for another tool's checkpoint, whose files do not say."""
        return None if self.recipe.facts.model is None else self.recipe.rounding

    @property
    def baseline_rounding(self) -> str:
        """The recipe's, without any steps that depend on the whole recipe."""
        return rounding_named(self.recipe.rounding).per_layer.name

    @property
    def proof(self) -> ContaminationCheck:
        return (
            self.conditions.held_out
            if self.conditions
            else ContaminationCheck(doubt="this report has no record of a check")
        )

    @property
    def measured_on(self) -> str:
        tokens = f"{self.conditions.tokens if self.conditions else len(self.domains) * self.seq_len:,}"
        if self.text == OWN_TEXT:
            return f"{tokens} tokens that the source model sampled itself"
        return f"{tokens} {'held-out ' * self.proof.proven}tokens of {self.text}"

    @property
    def caveats(self) -> list[str]:
        """Sentences on what the figures rest on."""
        if not (found := self.conditions):
            return [self.proof.words, "Device and precision were not recorded."]
        how = "The weights in the written files were run" if found.decoded else "transformers ran the checkpoint"
        words = [
            self.proof.words,
            f"{how if self.place else 'The weights were rounded in memory, sized as files would be, and run'} "
            f"in {found.precision} on {found.device}, which by itself causes a KL of {found.noise_floor:.1e} "
            "(the noise floor).",
        ]
        if blocks := self.recipe.layer_map.context.fp8_cache:
            words.append(
                f"The KV cache was rounded to FP8 in {len(blocks)} of {self.layout.blocks} blocks, for baselines too."
            )
        if self.domain_weights:
            weights = (f"{domain} {self.domain_weights[domain]:g}" for domain in dict.fromkeys(self.domains))
            words.append(f"Means weigh the kinds of text as {', '.join(weights)}.")
        if self.results[1:] and self.rounding != self.baseline_rounding:
            words.append(f"The baselines have {self.baseline_rounding} rounding, so a lead is not from the mix alone.")
        if behaviour := self.source.behaviour:
            words.append(behaviour.words)
        if found.tokens < _FEW_TOKENS:
            words.append("The test text is very short, so these figures are rough.")
        if self.kl < _ABOVE_NOISE * found.noise_floor:
            words.append("The checkpoint's KL is too near that floor to tell from noise.")
        return words

    @property
    def rival(self) -> Quality | None:
        """The best baseline that the same runtimes load, and that is no larger, within 2% of the quantizable bytes.

        One that is over a tenth smaller counts only if its KL is lower.
        """
        return self._best([own for own in self.results[1:] if own.needs in (None, self.results[0].needs)])

    def _best(self, baselines: Sequence[Quality]) -> Quality | None:
        ours, kl = self.results[0], {result.name: self.interval(result).mean for result in baselines}
        limit = largest_rival(ours.bytes, ours.bpw, self.layout, self.recipe.configured_target)
        no_larger = (own for own in baselines if own.bytes <= limit)
        near = (own for own in no_larger if own.bytes >= (1 - SAME_SIZE) * ours.bytes or kl[own.name] < self.kl)
        return min(near, key=lambda own: kl[own.name], default=None)

    @property
    def wider_menu(self) -> list[str]:
        """A sentence on what bit widths that fewer runtimes load would give at this size, if that is clearly better."""
        best = self._best([own for own in self.results[1:] if own.needs not in (None, self.results[0].needs)])
        if best and self.verdict(best) == "worse":
            kl = nats(self.interval(best).mean)
            return [f"At this size {best.name} has a lower KL, {kl}, but it {best.needs}."]
        ratio, needs = self.wider_menu_ratio, self.recipe.configured_target.rules.needed_by_all
        return [wider_menu_words(ratio, needs)] if ratio and needs else []

    @cached_property
    def _weights(self) -> int:
        layout = self.layout
        others = self.recipe.configured_target.codec.kept(layout.others, layout)
        own = (layer for layer in self.layers if layer.name in layout.by_name)  # An untied head is a copy.
        return sum(layer.weights for layer in own) + sum(math.prod(tensor.shape) for tensor in others)

    @cached_property
    def layers(self) -> list[Layer]:
        """Those that the checkpoint's format holds."""
        layout = self.recipe.as_written(self.layout)
        return self.recipe.configured_target.codec.kept(layout.layers, layout)

    def interval(self, result: Quality, domain: str | None = None) -> Interval:
        return Interval.weighted(result.kl, self.domains, self.domain_weights, domain).from_zero()

    def gain(self, baseline: Quality, domain: str | None = None) -> Interval:
        """The baseline's KL minus the checkpoint's, paired by sequence. Above zero, the checkpoint is better."""
        gains = np.subtract(baseline.kl, self.results[0].kl)
        return Interval.weighted(gains, self.domains, self.domain_weights, domain)

    def verdict(self, baseline: Quality) -> str:
        gain = self.gain(baseline)
        return "better" if gain.low > 0 else "worse" if gain.high < 0 else _TIE

    def rows(self, domain: str | None = None) -> list[dict[str, Any]]:
        """The figures of the source, the checkpoint and each baseline, over all text or one domain."""
        rows = []
        for result in (self.source, *self.results):
            row: dict[str, Any] = {"name": result.name, "domain": domain or "all", "bytes": result.bytes}
            row |= {
                "bpw": result.bpw,
                "file_bpw": 8 * result.bytes / max(1, self._weights),
                **dict(zip(("kl", "kl_low", "kl_high"), self.interval(result, domain), strict=True)),
            }
            row["bytes_per_token"] = result.bytes_per_token
            row["kl_p99"] = result.kl_p99 if domain is None else result.kl_p99_by_domain[domain]
            row["top1"] = Interval.weighted(result.top1, self.domains, self.domain_weights, domain).mean
            row["perplexity"] = perplexity(result.loss, self.domains, self.domain_weights, domain)
            row |= {} if domain else result.behaviour_figures
            if result in self.results[1:]:
                row |= dict(zip(("gain", "gain_low", "gain_high"), self.gain(result, domain), strict=True))
            rows.append(row)
        return rows

    def to_frame(self, by_domain: bool = False) -> "pd.DataFrame":
        """One row each for the source, the checkpoint and its baselines.

        `kl` and its 95% interval are in nats per token, and `top1` is the share of tokens with the source's most
        likely successor. `bpw` is bits per weight of the quantizable layers, and `file_bpw` of the whole files. A
        baseline's `gain` is its KL minus the checkpoint's. `bytes_per_token` are the weights that generating a token
        reads. `agreed_tokens` is how long greedy answers follow the source's, and `runaway_share` the share of them
        that loop or never stop. Further columns have the recipe's settings and the test `text`.

        Args:
            by_domain: Give those rows for each kind of text.

        Example:
            >>> list(report.to_frame()["name"][:2])
            ['16-bit source', 'this checkpoint']
        """
        import pandas as pd

        domains = dict.fromkeys(self.domains) if by_domain else [None]
        frame = pd.DataFrame([row for domain in domains for row in self.rows(domain)])
        return frame.assign(
            **self.recipe.settings | {"model": self.model, "rounding": self.rounding, "text": self.text}
        )

    def to_json(self) -> dict[str, Any]:
        """A summary, in which each figure can be reached by name. `save` writes everything."""
        by_domain = {domain: self.rows(domain) for domain in dict.fromkeys(self.domains)}
        names = {"model": self.model, "checkpoint": self.place and str(self.place), "text": self.text}
        source, ours, *baselines = self.rows()
        figures = {key: value for key, value in ours.items() if key not in ("name", "domain")}
        figures["kl_by_domain"] = {domain: self.interval(self.results[0], domain).mean for domain in by_domain}
        figures |= {"source": source, "baselines": {row["name"]: row for row in baselines}}
        figures |= {"by_domain": by_domain, "tasks": self.tasks, "tasks_in_chat": self.tasks_in_chat}
        figures |= {"stages": [stage._asdict() for stage in self.stages]}
        conditions = self.conditions.model_dump() if self.conditions else {}
        conditions["held_out"] = {"proven": self.proof.proven, **self.proof.model_dump()}
        roundings = {"rounding": self.rounding, "baseline_rounding": self.baseline_rounding}
        return names | figures | conditions | roundings | {"rival": self.rival and self.rival.name}

    def save(self, path: PathLike) -> Path:
        """Write everything as JSON. The checkpoint's place is kept relative to the file.

        Args:
            path: The file to write. It appears whole or not at all.

        Raises:
            WorkbenchError: If `path` cannot be written.

        Example:
            >>> report.save("out/report.json").name
            'report.json'
        """
        path = as_path(path)
        fields = {name: getattr(self, name) for name in _File.model_fields if name != "checkpoint"}
        if self.place:  # Relative, so that a report moves with its checkpoint.
            fields["checkpoint"] = Path(os.path.relpath(self.place.resolve(), path.resolve().parent)).as_posix()
        fields |= {"recipe": self.recipe.to_json(), "layout": self.layout.to_json()}
        data = {"format": FORMAT, "format_version": FORMAT_VERSION, **_File(**fields).model_dump()}
        lines = (f"{strict_json(key)}: {strict_json(value)}" for key, value in data.items())
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
        return path

    @classmethod
    def load(cls, path: "Report | PathLike") -> "Report":
        """Read a report. This needs neither model nor checkpoint.

        Args:
            path: A file that `save`, `workbench evaluate --out` or `workbench run` wrote.

        Raises:
            WorkbenchError: If it is absent or damaged, or has a newer format version.

        Example:
            >>> wb.Report.load(report.save("out/report.json")).kl == report.kl
            True
        """
        if isinstance(path, Report):
            return path
        path = as_path(path, "the result of `evaluate` or its file")
        data = read_json_object(path)
        require_format(data, FORMAT, FORMAT_VERSION, path)
        file = validated(_File, data, path)
        damaged = WorkbenchError(f"{path} is damaged. Run `workbench evaluate` again.")
        for result in (file.source, *file.results):
            lengths = {len(values) for values in (result.kl, result.top1, result.loss, file.domains)}
            if len(lengths) > 1 or result.kl_p99_by_domain.keys() != set(file.domains):
                raise damaged
            if np.isnan(result.loss).any():  # Version 1 gave those a KL of 0.
                raise WorkbenchError(f"In {path}, {result.name} gave NaN logits. Run `workbench evaluate` again.")
        if file.domain_weights and not file.domain_weights.keys() >= set(file.domains):
            raise damaged
        if any(scores.keys() != {"source", "checkpoint"} for task in file.tasks.values() for scores in task.values()):
            raise damaged
        try:
            layout = Layout.from_json(file.layout)
        except ValueError:
            raise damaged from None
        place = None if file.checkpoint is None else Path(os.path.normpath(path.resolve().parent / file.checkpoint))
        parsed: dict[str, Any] = {"place": place, "layout": layout}
        parsed["recipe"] = Recipe.from_json(file.recipe, path)
        return cls(**{key: value for key, value in file if key != "checkpoint"} | parsed)

    @property
    def conclusion(self) -> str:
        """A sentence on the comparison that matters, which is with the best baseline of about the same size."""
        if (baseline := self.rival) is None:
            return "No baseline of the same size was measured, so no gain is claimed."
        ours, theirs, growth = self.kl, self.interval(baseline).mean, baseline.bytes / self.results[0].bytes - 1
        size = f"{abs(growth):.1%} {'smaller' if growth < 0 else 'larger'}" if growth else "the same size"
        against = f"the best baseline of about this size ({baseline.name}, {size_text(baseline.bytes)}, {size})"
        both = f"{nats(ours)} nats per token for {self.results[0].name}, and {nats(theirs)} for the baseline"
        if self.verdict(baseline) == "better":
            return f"KL is {1 - ours / theirs:.0%} lower than that of {against}: {both}."
        if self.verdict(baseline) == "worse":
            return f"KL is higher than that of {against}: {both}. So {baseline.name} beats {self.results[0].name}."
        return f"There is no measurable gain over {against}: {both}. The test text is too short to tell them apart."

    def quality_table(self) -> Table:
        rows = []
        for row, result in zip(self.rows(), (self.source, *self.results), strict=True):
            kl = "0" if result is self.source else self.interval(result).text()
            size = size_text(row["bytes"]), f"{row['file_bpw']:.2f}", f"{row['bpw']:.2f}"
            rows.append((row["name"], *size, kl, f"{row['top1']:.1%}", f"{row['perplexity']:.2f}"))
        bits = "bits per weight (file)", "bits per weight (layers)"
        return Table(("weights", "size", *bits, "KL [95% interval]", "same top token", "perplexity"), rows)

    def gain_table(self) -> Table:
        size, winners = (
            self.results[0].bytes,
            {"better": self.results[0].name, "worse": "the baseline", _TIE: "too close to call"},
        )
        rows = [
            (own.name, f"{own.bytes / size - 1:+.1%}", own.groups, self.gain(own).text("+"), winners[self.verdict(own)])
            for own in self.results[1:]
        ]
        header = (
            "baseline",
            "its size",
            "its group sizes",
            f"its KL minus {self.results[0].name}'s [95% interval]",
            "lower KL",
        )
        return Table(header, rows)

    def domain_table(self) -> Table:
        return kl_by_domain(self.results, self.domains)

    def behaviour_table(self) -> Table:
        return behaviour_table({own.name: own.behaviour for own in (self.source, *self.results)})

    def task_table(self) -> Table:
        rows = [
            (task, metric, f"{values['source']:.4f}", f"{values['checkpoint']:.4f}")
            for task, metrics in self.tasks.items()
            for metric, values in metrics.items()
        ]
        return Table(
            ("task (as a chat)" if self.tasks_in_chat else "task", "metric", "source", self.results[0].name),
            rows,
            (0, 1),
        )

    def __repr__(self) -> str:
        rounding = f"{self.rounding} rounding" if self.rounding else "rounded by another tool"
        notes = [self.conclusion, *self.wider_menu, *self.caveats]
        return paragraphs(
            f"{self.model}, {rounding}: measured on {self.measured_on}",
            self.quality_table(),
            self.gain_table(),
            "\n".join(notes),
            serve_line(self.recipe, self.layout, shlex.quote(str(self.place))) if self.place else None,
            self.domain_table(),
            self.behaviour_table(),
            self.task_table(),
            stage_table(self.stages),
        )
