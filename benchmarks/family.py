"""CPU time of three sizes for three targets in one `run`, beside that of one checkpoint, each with an empty cache."""

import sys
from pathlib import Path

from shared import Measured, kept_figures, measure, parser

import workbench as wb
from workbench.util.console import Table

BUDGETS, TARGETS = ("4.5bpw", "5.5bpw", "6.5bpw"), ("autoround", "gguf", "mlx")


def cost(model: str, out: Path, budgets: tuple[str, ...], targets: tuple[str, ...]) -> Measured:
    options = [*(f"--budget={budget}" for budget in budgets), *(f"--target={target}" for target in targets)]
    command = (sys.executable, "-m", "workbench", "run", model, *options, "--out", out)
    env = {"WORKBENCH_CACHE": f"{out}-cache"}
    return Measured(*kept_figures(out.with_name(f"{out.name}.json"), lambda: measure(*command, env=env)))


def family(model: str, out: Path) -> tuple[wb.Family, Measured]:
    spent = cost(model, folder := out / "family" / "nine", BUDGETS, TARGETS)
    return wb.Family.load(folder), spent


def main() -> None:
    options = parser(__doc__)
    options.add_argument("targets", nargs="*", help=f"of the single runs; default: {' '.join(TARGETS)}")
    given = options.parse_args()
    alone = {x: cost(given.model, given.out / "family" / x, BUDGETS[1:2], (x,)) for x in given.targets or TARGETS}
    (members, together), rows = family(given.model, given.out), []
    for target, spent in alone.items():
        reports = (
            wb.Report.load(given.out / "family" / target / "report.json"),
            members.reports[f"{target}-{BUDGETS[1]}"],
        )
        times = f"{spent.cpu_seconds:.0f} s", f"{together.cpu_seconds / spent.cpu_seconds:.2f}"
        rows.append((target, *times, *(f"{report.kl:.4f}" for report in reports)))
    print(f"{members}\n\nAll nine: {together.cpu_seconds:.0f} s, {together.peak_bytes / 1e9:.2f} GB")
    print(Table((f"one run at {BUDGETS[1]}", "time", "nine over one", "KL alone", "KL in the family"), rows))


if __name__ == "__main__":
    main()
