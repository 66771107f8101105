"""The GGUF files of quality.py in llama.cpp itself: KL by llama-perplexity, and tokens per second.

Finished steps are kept under --out; delete a file to make it again. Run `make llama-cpp` first.
"""

import json
import re
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
from entrants import CHECKPOINT, LLAMA_CPP, Entrants
from quality import MIXES, field, home
from scoring import gain, size_of
from shared import kept, kept_figures, measure, parser
from texts import WIKI_TEST, Texts

from workbench.util.console import Table


class Comparison:
    def __init__(self, given: Namespace) -> None:
        self._entrants, self._given = Entrants(given.model, home(given.out, given.model)), given
        self._text = Texts(given.data, given.out).file(WIKI_TEST)

    def rows(self, mix: str) -> list[tuple[str, ...]]:
        """The peer's, and ours."""
        rows, peer = [], None
        for name in (mix, f"ours-gguf-{mix}"):
            folder = self._entrants.folder(name, field(self._entrants)[name].write)
            file = folder / CHECKPOINT / "model.gguf"
            kl = kept_figures(folder / "llama-kl.json", partial(self._kl, file))
            speeds = (f"{x:.1f}" for x in kept_figures(folder / "speed.json", partial(self._speed, file)))
            rows.append(
                (name, f"{size_of(file.parent):,}", f"{np.mean(kl):.4f}", gain(peer, kl) if peer else "", *speeds)
            )
            peer = kl
        return rows

    def _llama(self, program: str, file: Path, *arguments: object) -> str:
        return measure(LLAMA_CPP / f"llama-{program}", "-m", file, "-t", self._given.threads, *arguments).output

    def _kl(self, file: Path) -> list[float]:
        """By chunk, from the running means that it prints."""
        common, text = ("-c", 512, "--kl-divergence-base"), ("-f", self._text, "--chunks", self._given.chunks)
        base = kept(
            self._entrants.out / "base.kld",
            lambda path: self._llama("perplexity", self._entrants.converted("f32"), *text, *common, path),
        )
        printed = self._llama("perplexity", file, "-ub", self._given.batch, *common, base, "--kl-divergence")
        means = [float(line.split("±")[2].split()[-1]) for line in printed.splitlines() if re.match(r" *\d+ .*±", line)]
        return np.diff([0, *(np.arange(1, len(means) + 1) * means)]).tolist()

    def _speed(self, file: Path) -> list[float]:
        """Tokens per second in reading a prompt, and in generating."""
        printed = self._llama("bench", file, "-p", 256, "-n", 32, "-r", 3, "-o", "json")
        return [float(np.median(test["samples_ts"])) for test in json.loads(printed)]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("mixes", nargs="*", default=MIXES, help=f"of {', '.join(MIXES)}")
    options.add_argument("--threads", type=int, default=1, help="of llama.cpp")
    options.add_argument("--chunks", type=int, default=8, help="of 512 tokens of wiki, for llama-perplexity")
    options.add_argument("--batch", type=int, default=512, help="below 32, a build with BLAS uses its own kernels")
    given = options.parse_args()
    comparison = Comparison(given)
    rows = [row for mix in given.mixes for row in comparison.rows(mix)]
    print(Table(("file", "bytes", "KL", "gain (95%, paired)", "prompt tokens/s", "generated tokens/s"), rows))


if __name__ == "__main__":
    main()
