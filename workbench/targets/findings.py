"""What `check` reports."""

from collections.abc import Mapping
from typing import NamedTuple

from workbench.util.names import brief


class Finding(NamedTuple):
    """Something that will fail, or run badly, in the target's runtime."""

    severity: str  # "error" or "warning"
    modules: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.modules}: {self.problem} {self.remedy}".rstrip()


def findings_by(severity: str, reasons: Mapping[str, str | None], remedy: str) -> list[Finding]:
    """One finding for each distinct reason."""
    grouped: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        if reason:
            grouped.setdefault(reason, []).append(name)
    return [Finding(severity, brief(names), f"{reason}.", remedy) for reason, names in grouped.items()]
