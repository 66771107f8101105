"""The colours and the number formats that all views share."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.sensitivity.table import Sensitivity
from workbench.util.console import nats, size_text

# Colours shared by plots, tables and the explorer. All stay distinct under the common colour blindnesses.

# Darker with every added bit, so that the order survives in grey too.
WIDTHS = {2: "#fdf3c4", 3: "#e3efb5", 4: "#bfe3d0", 5: "#7cc7c0", 6: "#41a0c4", 8: "#2166ac", 16: "#54278f"}
# Okabe and Ito's set.
BLUE, ORANGE, GREEN, PINK, SKY, RED = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
PIN = "#d81b7a"  # As in board.css.
# Pale for robust, dark for fragile: ColorBrewer's YlOrBr.
HEAT = ("#fff7bc", "#fee391", "#fec44f", "#fe9929", "#ec7014", "#cc4c02", "#993404", "#662506")
UNSCORED = "#c8cdd2"


def width_colour(bits: int) -> str:
    return WIDTHS[min(WIDTHS, key=lambda known: abs(known - bits))]


def heat_range(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The ends of a logarithmic scale: the idlest few layers are left below it, or they would flatten the rest."""
    positive = [float(value) for value in values if 0 < value < np.inf] or [1.0]
    high = max(positive)
    return min(max(float(np.quantile(positive, 0.03)), high / 1000), high / 2), high


def heat_colours(values: Sequence[float] | np.ndarray) -> list[str]:
    """Grey for NaN, and the darkest for infinity."""
    (low, high), unscored = heat_range(values), np.isnan(values)
    places = np.log(np.where(unscored, low, np.clip(values, low, high)) / low) / np.log(high / low) * (len(HEAT) - 1)
    channels = [np.interp(places, range(len(HEAT)), stops) for stops in zip(*map(_channels, HEAT), strict=True)]
    colours = ["#" + bytes(colour).hex() for colour in np.column_stack(channels).round().astype(int).tolist()]
    return np.where(unscored, UNSCORED, colours).tolist()


def ink_on(colour: str) -> str:
    """Near-black or white, whichever reads better on a background."""
    red, green, blue = _channels(colour)
    return "#16202a" if 0.299 * red + 0.587 * green + 0.114 * blue > 128 else "#ffffff"


def _channels(colour: str) -> bytes:
    return bytes.fromhex(colour[1:])


# Numbers, and what they rest on, as every view writes them.


def caveats(sensitivity: Sensitivity) -> list[str]:
    return list(filter(None, [sensitivity.metric.note]))


def with_error(value: float, error: float) -> str:
    """Both to the same decimal place. Only our own metric has an error to show."""
    if not math.isfinite(value):
        return "not scored" if math.isnan(value) else "overflows"
    if value == 0 or error == 0:
        return nats(value)
    if value < 1e-4:
        power = math.floor(math.log10(abs(value)))
        return f"({value / 10**power:.2f} ± {error / 10**power:.2f})e{power:03d}"
    return f"{nats(value)} ± {error:.{len(nats(value).partition('.')[2])}f}"


def size_change(size: float) -> str:
    return ("+" if size > 0 else "") + size_text(size)


def size_unit(size: float) -> tuple[str, float]:
    """The unit for an axis that reaches `size` bytes."""
    return ("GB", 1e9) if size >= 1e10 else ("MB", 1e6)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
