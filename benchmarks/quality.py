"""Size against held-out KL: ours, AutoRound's AutoScheme, mlx_lm.convert and llama.cpp's own mixes.

Finished entrants are kept under --out; delete a folder to run that one again. Name entrants to run only those.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from entrants import CHECKPOINT, Entrants
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scoring import Scorer, gain, size_of
from shared import Measured, kept_figures, parser
from texts import Texts, spaced_sequences

from workbench.util.console import Table

BUDGET, BUDGET_BPW = 127_300_000, 5.32
MIXES = ("IQ4_XS", "Q4_K_M", "Q5_K_M")
MLX_RECIPES = {"mlx_lm-4bit": (), "mlx_lm-mixed_4_6": ("--quant-predicate", "mixed_4_6")}
TUNED = "autoscheme-tuned"
_COLOURS = {"vLLM": "#0072b2", "llama.cpp": "#d55e00", "MLX": "#009e73"}


class Entrant(NamedTuple):
    runtime: str
    write: Callable[[Path], list[Measured]]
    rival: str | None = None  # The peer that one of ours is compared with.


class Row(NamedTuple):
    bytes: int
    kl: list[float]
    cost: dict


def field(entrants: Entrants) -> dict[str, Entrant]:
    """The default comes first, so that its time includes all of its roundings."""

    def within(peer: str, target: str, folder: Path) -> list[Measured]:
        size = size_of(entrants.folder(peer, found[peer].write) / CHECKPOINT)
        return entrants.ours(("--target", target, "--budget", size), folder)

    everything = ("--budget", BUDGET, "--target", "compressed-tensors", "--bits", "all")
    found = {
        "ours-default": Entrant("vLLM", partial(entrants.ours, ("--budget", BUDGET)), TUNED),
        TUNED: Entrant("vLLM", partial(entrants.autoscheme, "tuned", BUDGET_BPW)),
        "ours-all": Entrant("vLLM", partial(entrants.ours, everything)),
        "ours-all-embedding": Entrant("vLLM", partial(entrants.ours, (*everything, "--embedding"))),
    }
    for mix in MIXES:
        found[f"ours-gguf-{mix}"] = Entrant("llama.cpp", partial(within, mix, "gguf"), mix)
        found[mix] = Entrant("llama.cpp", partial(entrants.llama_cpp, mix))
    for peer, options in MLX_RECIPES.items():
        found[peer.replace("mlx_lm", "ours-mlx")] = Entrant("MLX", partial(within, peer, "mlx"), peer)
        found[peer] = Entrant("MLX", partial(entrants.mlx_lm, options))
    return found


def home(out: Path, model: str) -> Path:
    return out / "quality" / model.rpartition("/")[2]


def scored(folder: Path, scorer: Scorer) -> Row:
    kl = kept_figures(folder / "kl.json", lambda: scorer.kl(folder / CHECKPOINT))
    return Row(size_of(folder / CHECKPOINT), kl, json.loads((folder / "cost.json").read_text()))


def report(rows: dict[str, Row], entrants: dict[str, Entrant], scorer: Scorer) -> str:
    lines = []
    for name, row in rows.items():
        rival = rows.get(entrants[name].rival or "")
        figures = (f"{kl:.4f}" for kl in (*scorer.by_domain(row.kl).values(), np.mean(row.kl)))
        cost = "{seconds:.0f} s on {threads}, {gb:.2f} GB".format(**row.cost, gb=row.cost["peak_bytes"] / 1e9)
        timed = cost if name in ("ours-default", TUNED, "ours-gguf-Q4_K_M", "Q4_K_M") else ""  # The others share steps.
        lines.append((name, f"{row.bytes:,}", *figures, gain(rival.kl, row.kl) if rival else "", timed))
    domains = dict.fromkeys(scorer.sequences.domains)
    return Table(("entrant", "bytes", *domains, "mean", "gain over its peer (95%, paired)", "cost"), lines)


def plot(rows: dict[str, Row], entrants: dict[str, Entrant], title: str) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, row in rows.items():
        ours, colour = name.startswith("ours"), _COLOURS[entrants[name].runtime]
        place = row.bytes / 1e6, np.mean(row.kl)
        axes.plot(*place, "o", markersize=8, color=colour, markerfacecolor=colour if ours else "white")
        label = "ours" if ours and entrants[name].runtime != "vLLM" else name
        axes.annotate(label, place, (7, 0), textcoords="offset points", va="center", fontsize=9)
        if rival := rows.get(entrants[name].rival or ""):
            ends = (place[0], rival.bytes / 1e6), (place[1], np.mean(rival.kl))
            axes.plot(*ends, color=colour, linewidth=0.8, zorder=1)
    for runtime, colour in _COLOURS.items():
        axes.plot([], [], "o", color=colour, label=f"for {runtime}")
    axes.plot([], [], "o", color="grey", markerfacecolor="white", label="a peer")
    axes.set(title=title, xlabel="Size of the weights (MB)", ylabel="Measured KL (nats per token)", yscale="log")
    axes.set_xlim(right=axes.get_xlim()[1] + 11)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25, which="both")
    axes.legend(frameon=False)
    return figure


def main() -> None:
    options = parser(__doc__)
    options.add_argument("entrants", nargs="*", help=f"default: all. {TUNED} takes about an hour of one core")
    given = options.parse_args()
    entrants, texts = Entrants(given.model, home(given.out, given.model)), Texts(given.data, given.out)
    everyone, tokenizer = field(entrants), entrants.model.tokenizer
    if unknown := set(given.entrants) - everyone.keys():
        options.error(f"there is no {min(unknown)}. Choose among {', '.join(everyone)}")
    scorer = Scorer(entrants.model, spaced_sequences(texts.domains(tokenizer), tokenizer))
    for name in given.entrants or everyone:
        entrants.folder(name, everyone[name].write)
    rows = {name: scored(entrants.out / name, scorer) for name in everyone if (entrants.out / name).exists()}
    plot(rows, everyone, entrants.out.name).savefig(entrants.out / "quality.png", dpi=110)
    print(f"{report(rows, everyone, scorer)}\nThe plot is {entrants.out / 'quality.png'}")


if __name__ == "__main__":
    main()
