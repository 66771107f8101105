"""`--fail-above`: a limit on measured KL that sets the exit status."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.evaluation.report import Report


class Gate:
    def __init__(self, limit: float | None) -> None:
        if limit is not None and not 0 <= limit < math.inf:
            raise WorkbenchError(f"--fail-above is {limit}. Give a KL in nats per token, such as 0.05.")
        self._limit = limit

    def passes(self, report: "Report") -> bool:
        return self._limit is None or report.kl <= self._limit

    def to_json(self, reports: Mapping[str, "Report"]) -> dict[str, Any]:
        passed = all(map(self.passes, reports.values()))
        return {} if self._limit is None else {"fail_above": self._limit, "passed": passed}

    def verdicts(self, reports: Mapping[str, "Report"]) -> list[str]:
        return [
            f"{'Passed' if self.passes(report) else 'Failed'}: the KL of {name or 'the checkpoint'} is "
            f"{report.kl:.4g}, and the limit is {self._limit:g}."
            for name, report in reports.items()
            if self._limit is not None
        ]
