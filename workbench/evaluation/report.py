"""The report: quality of a checkpoint and its baselines, kept by window so that comparisons are paired."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pydantic

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.targets.layer_map import validated
from workbench.util.console import table
from workbench.util.files import PathLike, as_path, read_json_object, require_format, write_text
from workbench.util.html_repr import HtmlRepr

if TYPE_CHECKING:
    import pandas as pd

FORMAT, FORMAT_VERSION = "workbench-report", 1
CHECKPOINT = "this checkpoint"


class Interval(NamedTuple):
    """A mean over windows with its 95% t-interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Interval":
        from scipy.special import stdtrit

        mean, count = float(values.mean()), len(values)
        reach = float(stdtrit(count - 1, 0.975) * values.std(ddof=1)) / math.sqrt(count) if count > 1 else math.inf
        return cls(mean, mean - reach, mean + reach)


class Quality(pydantic.BaseModel, frozen=True):
    """One set of weights. The lists have a value for each window."""

    name: str
    bytes: int = pydantic.Field(gt=0, lt=2**62)
    bpw: float
    kl: list[float]
    top1: list[float]
    loss: list[float]  # Mean -log p of the text.
    kl_p99: float  # Over all tokens.
    kl_p99_by_domain: dict[str, float]
    predicted_kl: float | None = None


class _File(pydantic.BaseModel):
    """The keys in the file. Those of Quality are stored too."""

    model: str
    checkpoint: str = pydantic.Field(pattern=r"^[^\x00]*$")
    text: str
    seq_len: int
    domains: list[str] = pydantic.Field(min_length=1)
    source: Quality
    results: list[Quality] = pydantic.Field(min_length=1)
    tasks: dict[str, dict[str, dict[str, float]]]
    recipe: dict[str, Any]
    layout: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Report(HtmlRepr):
    model: str
    checkpoint: Path
    recipe: Recipe
    layout: Layout
    text: str  # Where the held-out text came from.
    seq_len: int
    domains: Sequence[str]  # Of each window.
    source: Quality
    results: Sequence[Quality]  # The checkpoint, then its baselines.
    tasks: Mapping[str, Mapping[str, Mapping[str, float]]] = field(default_factory=dict)  # task, metric, model

    @property
    def kl(self) -> float:
        """The checkpoint's mean KL from the source, in nats per token."""
        return self.interval(self.results[0]).mean

    def interval(self, result: Quality, domain: str | None = None) -> Interval:
        return Interval.of(self._within(result.kl, domain))

    def gain(self, baseline: Quality, domain: str | None = None) -> Interval:
        """The baseline's KL minus the checkpoint's, paired by window. Above zero, the checkpoint is better."""
        return Interval.of(self._within(baseline.kl, domain) - self._within(self.results[0].kl, domain))

    def verdict(self, baseline: Quality) -> str:
        gain = self.gain(baseline)
        return "better" if gain.low > 0 else "worse" if gain.high < 0 else "no measurable gain"

    def _within(self, values: Sequence[float], domain: str | None) -> np.ndarray:
        return np.array([v for v, own in zip(values, self.domains, strict=True) if domain in (None, own)])

    def rows(self, domain: str | None = None) -> list[dict[str, Any]]:
        """The figures of the source, the checkpoint and each baseline, over all text or one domain."""
        rows = []
        for result in (self.source, *self.results):
            row: dict[str, Any] = {"name": result.name, "domain": domain or "all", "bytes": result.bytes}
            row |= {
                "bpw": result.bpw,
                **dict(zip(("kl", "kl_low", "kl_high"), self.interval(result, domain), strict=True)),
            }
            row["kl_p99"] = result.kl_p99 if domain is None else result.kl_p99_by_domain[domain]
            row["top1"] = float(self._within(result.top1, domain).mean())
            row["perplexity"] = math.exp(min(700, self._within(result.loss, domain).mean()))
            if result in self.results[1:]:
                row |= dict(zip(("gain", "gain_low", "gain_high"), self.gain(result, domain), strict=True))
            rows.append(row)
        return rows

    def to_frame(self, by_domain: bool = False) -> "pd.DataFrame":
        """One row each for the source, the checkpoint and its baselines.

        `kl` and its 95% interval are in nats per token, `bpw` is bits per weight, and `top1` is the share of tokens
        with the source's most likely successor. A baseline's `gain` is its KL minus the checkpoint's.

        Args:
            by_domain: Give those rows for each kind of text.

        Example:
            >>> list(report.to_frame()["name"][:2])
            ['16-bit source', 'this checkpoint']
        """
        import pandas as pd

        domains = dict.fromkeys(self.domains) if by_domain else [None]
        return pd.DataFrame([row for domain in domains for row in self.rows(domain)])

    def to_json(self) -> dict[str, Any]:
        """A summary. `save` writes everything."""
        by_domain = {domain: self.rows(domain) for domain in dict.fromkeys(self.domains)}
        names = {"model": self.model, "checkpoint": str(self.checkpoint), "text": self.text}
        return names | {"kl": self.kl, "results": self.rows(), "by_domain": by_domain, "tasks": self.tasks}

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
        fields = {name: getattr(self, name) for name in _File.model_fields}
        # Relative, so that a report moves with its checkpoint.
        fields["checkpoint"] = Path(os.path.relpath(self.checkpoint.resolve(), path.resolve().parent)).as_posix()
        fields |= {"recipe": self.recipe.to_json(), "layout": self.layout.to_json()}
        data = {"format": FORMAT, "format_version": FORMAT_VERSION, **_File(**fields).model_dump()}
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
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
        if any(scores.keys() != {"source", "checkpoint"} for task in file.tasks.values() for scores in task.values()):
            raise damaged
        try:
            layout = Layout.from_json(file.layout)
        except ValueError:
            raise damaged from None
        checkpoint = Path(os.path.normpath(path.resolve().parent / file.checkpoint))
        parsed: dict[str, Any] = {"checkpoint": checkpoint, "layout": layout}
        parsed["recipe"] = Recipe.from_json(file.recipe, path)
        return cls(**dict(file) | parsed)

    def __repr__(self) -> str:
        domains = list(dict.fromkeys(self.domains))
        cells = []
        for row, result in zip(self.rows(), (self.source, *self.results), strict=True):
            gain = ""
            if "gain" in row:
                gain = f"{row['gain']:+.4f} [{row['gain_low']:+.4f}, {row['gain_high']:+.4f}] {self.verdict(result)}"
            figures = (f"{row['kl']:.4f}", f"{row['kl_p99']:.3f}", f"{row['top1']:.1%}", f"{row['perplexity']:.2f}")
            cells.append((row["name"], f"{row['bytes'] / 1e6:.2f}", f"{row['bpw']:.2f}", *figures, gain))
        parts = [
            f"{self.model}, {self.recipe.rounding} rounding: measured on {len(self.domains)} x {self.seq_len} "
            f"held-out tokens of {self.text}",
            table(("", "MB", "bits", "KL", "KL p99", "top-1", "perplexity", "our gain in KL [95%, paired]"), cells),
        ]
        if len(domains) > 1:
            kl = [(r.name, *(f"{self.interval(r, domain).mean:.4f}" for domain in domains)) for r in self.results]
            parts.append(table(("KL by domain", *domains), kl))
        scores = [
            (task, metric, f"{values['source']:.4f}", f"{values['checkpoint']:.4f}")
            for task, metrics in self.tasks.items()
            for metric, values in metrics.items()
        ]
        if scores:
            parts.append(table(("task", "metric", "source", "checkpoint"), scores))
        return "\n\n".join(parts)
