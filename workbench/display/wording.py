"""Numbers, and what they rest on, as every view writes them."""

import math

from workbench.evaluation.measurement import Interval
from workbench.sensitivity.table import Sensitivity
from workbench.util.console import size_text


def kl_name(sensitivity: Sensitivity) -> str:
    return "estimated KL" if sensitivity.statistics.data_free else "predicted KL"


def caveats(sensitivity: Sensitivity) -> list[str]:
    rough = "A data-free estimate, from weight error and role priors: no text was run, so KL figures are rough."
    return [rough] if sensitivity.statistics.data_free else []


def nats(value: float, sign: str = "") -> str:
    """Three significant digits, in plain decimals while those stay short."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    value = float(f"{value:.3g}")  # So that 0.09996 has the decimals of 0.100.
    if abs(value) < 1e-4:
        return f"{value:{sign}.2e}"
    return f"{value:{sign}.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def with_error(value: float, error: float) -> str:
    """Both to the same decimal place. A data-free estimate has no error to show."""
    if not math.isfinite(value):
        return "not scored" if math.isnan(value) else "overflows"
    if value == 0 or error == 0:
        return nats(value)
    if value < 1e-4:
        power = math.floor(math.log10(abs(value)))
        return f"({value / 10**power:.2f} ± {error / 10**power:.2f})e{power:03d}"
    return f"{nats(value)} ± {error:.{len(nats(value).partition('.')[2])}f}"


def with_interval(interval: Interval, sign: str = "") -> str:
    mean = nats(interval.mean, sign)
    style = f"{sign}.1e" if "e" in mean else f"{sign}.{len(mean.partition('.')[2])}f"
    return f"{mean} [{interval.low:{style}}, {interval.high:{style}}]"


def size_change(size: float) -> str:
    return ("+" if size > 0 else "") + size_text(size)


def size_unit(size: float) -> tuple[str, float]:
    """The unit for an axis that reaches `size` bytes."""
    return ("GB", 1e9) if size >= 1e10 else ("MB", 1e6)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
