"""A family: several sizes and formats of one model, measured on the same tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pydantic

from workbench.errors import WorkbenchError, warn
from workbench.evaluation.measurement import Interval
from workbench.evaluation.report import REPORT_FILE, Report
from workbench.targets.layer_map import validated
from workbench.util.console import HtmlRepr, Table, size_text
from workbench.util.files import PathLike, as_path, read_json_object, require_format, write_json

if TYPE_CHECKING:
    import pandas as pd

FORMAT, FORMAT_VERSION = "workbench-family", 1
FAMILY_FILE = "family.json"
_FIGURES = ("bytes", "file_bpw", "kl", "kl_low", "kl_high", "top1", "perplexity")


class _File(pydantic.BaseModel):
    members: list[Annotated[str, pydantic.Field(pattern=r"^\w[\w.-]*$")]] = pydantic.Field(min_length=1, max_length=999)
    repo_id: str | None = None


@dataclass(frozen=True, repr=False)
class Family(HtmlRepr):
    """What `run` gives for several budgets or targets. `.reports` has each member's `Report`, by its folder's name."""

    folder: Path
    reports: Mapping[str, Report]
    repo_id: str | None = None

    @classmethod
    def load(cls, folder: "Family | PathLike") -> "Family":
        """Read a family. A member whose folder is gone is left out, with a warning.

        Args:
            folder: The `out` of its `run`.

        Raises:
            WorkbenchError: If it is absent or damaged, or has a newer format version.

        Example:
            >>> list(wb.Family.load(family.folder).reports)
            ['autoround-5bpw', 'autoround-7bpw']
        """
        if isinstance(folder, Family):
            return folder
        folder = as_path(folder, "the folder of a family")
        return cls._read(folder.parent if folder.name == FAMILY_FILE else folder, None)

    @classmethod
    def _read(cls, folder: Path, like: Report | None) -> "Family":
        """Keep the members that were measured as `like` was, or else as the first one was."""
        file, reports = read_family_file(folder / FAMILY_FILE), dict[str, Report]()
        for name in file.members:
            if not (path := folder / name / REPORT_FILE).is_file():
                warn(f"{name} is left out of the family, since {path} is gone.")
            elif _are_comparable(report := Report.load(path), like or next(iter(reports.values()), report)):
                reports[name] = report
            else:
                warn(f"{name} is left out of the family, since it was measured on other text or another model.")
        if not reports:
            raise WorkbenchError(f"No member of the family in {folder} is left. Run the same command again.")
        return cls(folder, reports, file.repo_id)

    @classmethod
    def around(cls, report: Report) -> "Family | None":
        """The family that the report's checkpoint was written in, if it is still there."""
        member = report.checkpoint.resolve().parent
        if not (path := member.parent / FAMILY_FILE).is_file() or member.name not in read_family_file(path).members:
            return None
        stored = member / REPORT_FILE
        family = cls._read(member.parent, Report.load(stored) if stored.is_file() else None)
        return family if family.name_of(report) else None

    def save(self) -> None:
        """Write family.json. The members of an earlier family in the same folder stay in it."""
        path, members = self.folder / FAMILY_FILE, list(self.reports)
        earlier = read_family_file(path) if path.is_file() else _File(members=members)
        members += [name for name in earlier.members if name not in members and (self.folder / name).is_dir()]
        file = _File(members=members, repo_id=self.repo_id or earlier.repo_id)
        write_json(path, {"format": FORMAT, "format_version": FORMAT_VERSION, **file.model_dump()})

    def for_sharing(self) -> "Family":
        return replace(self, reports={name: report.for_sharing() for name, report in self.reports.items()})

    def name_of(self, report: Report) -> str | None:
        place = report.checkpoint.resolve()
        return next((name for name, own in self.reports.items() if own.checkpoint.resolve() == place), None)

    def repo_id_of(self, name: str) -> str | None:
        return member_id(self.repo_id, name)

    def runtimes_of(self, name: str) -> str:
        report = self.reports[name]
        return report.recipe.configured_target.loading.for_model(report.layout).runtimes

    @property
    def first(self) -> Report:
        return next(iter(self.reports.values()))

    def rows(self) -> list[dict[str, Any]]:
        """Return the members' figures by target, and within each the smallest first."""
        rows: list[dict[str, Any]] = []
        for target in dict.fromkeys(report.recipe.target for report in self.reports.values()):
            own = {name: report for name, report in self.reports.items() if report.recipe.target == target}
            for name in sorted(own, key=lambda name: own[name].results[0].bytes):
                report, figures = own[name], own[name].rows()[1]
                row = {"name": name, "target": target, **{key: figures[key] for key in _FIGURES}}
                row |= {"checkpoint": str(report.checkpoint), "repo_id": self.repo_id_of(name)}
                rows.append(row | {"advice": self._advice(name, [x for x in rows if x["target"] == target], len(own))})
        return rows

    def _advice(self, name: str, smaller: list[dict[str, Any]], count: int) -> str:
        """Compare a member among the files of one format. A gain counts only if its paired interval excludes zero."""
        if not smaller:
            return "the smallest of its format" if count > 1 else "the only one of its format"
        rival, report = min(smaller, key=lambda row: row["kl"]), self.reports[name]
        gains = np.subtract(self.reports[rival["name"]].results[0].kl, report.results[0].kl)
        if (gain := Interval.weighted(gains, report.domains, report.domain_weights)).low <= 0:
            return f"not measurably better than {rival['name']}"
        growth = report.results[0].bytes / rival["bytes"] - 1
        return f"{min(0.99, gain.mean / rival['kl']):.0%} less KL than {rival['name']}, for {growth:.0%} more bytes"

    def to_frame(self) -> "pd.DataFrame":
        """One row for each member, with its `bytes`, and its `kl` and 95% interval in nats per token.

        Example:
            >>> family.to_frame()["bytes"].is_monotonic_increasing
            True
        """
        import pandas as pd

        settings = {name: own.recipe.settings | {"model": own.model} for name, own in self.reports.items()}
        return pd.DataFrame([row | settings[row["name"]] for row in self.rows()])

    def to_json(self) -> dict[str, Any]:
        return {"model": self.first.model, "members": {name: own.to_json() for name, own in self.reports.items()}}

    def table(self) -> Table:
        rows = [
            (
                *(row["name"], self.runtimes_of(row["name"]), row["advice"]),
                *(size_text(row["bytes"]), Interval.in_row(row, "kl").text(), f"{row['top1']:.1%}"),
            )
            for row in self.rows()
        ]
        return Table(("file", "for", "what you get", "size", "KL [95% interval]", "same top token"), rows, (0, 1, 2))

    def __repr__(self) -> str:
        return f"{self.first.model}: measured on {self.first.measured_on}\n\n{self.table()}"


def member_id(repo_id: str | None, name: str) -> str | None:
    """Each member has a repository of its own, since loaders take one config.json from each."""
    return repo_id and f"{repo_id}-{name}"


def read_family_file(path: Path) -> _File:
    require_format(data := read_json_object(path), FORMAT, FORMAT_VERSION, path)
    return validated(_File, data, path)


def _are_comparable(one: Report, other: Report) -> bool:
    if one.source_id.fingerprint and other.source_id.fingerprint and not one.source_id.matches(other.source_id):
        return False
    alike = (one.text, list(one.domains)) == (other.text, list(other.domains))
    return alike and np.allclose(one.source.loss, other.source.loss, rtol=1e-3)
