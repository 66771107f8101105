"""What trials gain over trial 0, on text that the search never saw, on the written checkpoints.

Finished steps are kept under --out; delete a folder to run that one again.
"""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
from entrants import Entrants
from quality import home, scored
from scoring import Scorer, gain
from shared import parser
from texts import Texts, spaced_sequences

from workbench.util.console import Table

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = ("3-bits", "worst-domain", "granite")


def entered(case: str, given: Namespace) -> tuple[Entrants, tuple[object, ...], Scorer]:
    """With the search's options, and the fresh text."""
    texts = Texts(given.data, given.out)
    if case == "worst-domain":
        fitted, fresh = texts.languages()
        out = given.out / "languages" / given.model.rpartition("/")[2]
        options = [word for name, text in fitted.items() for word in ("--text", _saved(out / f"{name}.txt", text))]
        entrants = Entrants(given.model, out, (*options, "--samples", 48, "--seq-len", 128))
        sequences = spaced_sequences(fresh, entrants.model.tokenizer, 8, 128)
        return entrants, ("--budget", "5.3bpw", "--objective", "worst-domain"), Scorer(entrants.model, sequences)
    model = GRANITE if case == "granite" else given.model
    entrants = Entrants(model, home(given.out, model))
    sequences = spaced_sequences(texts.domains(entrants.model.tokenizer), entrants.model.tokenizer)
    search = ("--budget", "5.3bpw") if case == "granite" else ("--budget", "3bpw", "--bits", "2,3,4,5,6,8")
    return entrants, search, Scorer(entrants.model, sequences)


def _saved(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def worst_domain(first: list[float], best: list[float], scorer: Scorer) -> tuple[float, float, str]:
    """A maximum has no standard error, so the interval is from resampling each domain's sequences, in pairs."""
    kl = np.array([first, best]).reshape(2, len(set(scorer.sequences.domains)), -1)
    drawn = np.random.default_rng(0).integers(kl.shape[2], size=(4000, 1, *kl.shape[1:]))
    resampled = np.take_along_axis(kl[None], drawn, -1).mean(-1).max(-1)
    (before, after), (low, high) = kl.mean(-1).max(-1), np.quantile(resampled @ [1, -1], [0.025, 0.975])
    return before, after, f"{before - after:+.4f} ({low:+.4f} to {high:+.4f})"


def row(case: str, given: Namespace) -> tuple[str, ...]:
    entrants, search, scorer = entered(case, given)
    runs = {"trials": search, "trial-0": (*search, "--trials", 1)}
    folders = [entrants.folder(f"{case}-{name}", partial(entrants.ours, options)) for name, options in runs.items()]
    best, first = (scored(folder, scorer).kl for folder in folders)
    before, after, gained = np.mean(first), np.mean(best), gain(first, best)
    if case == "worst-domain":
        before, after, gained = worst_domain(first, best, scorer)
    facts = json.loads((folders[0] / "recipe.json").read_text())["provenance"]
    return case, f"{before:.4f}", f"{after:.4f}", gained, f"{facts['winning_trial']} of {facts['trials']}"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    given = options.parse_args()
    if unknown := set(given.cases) - set(CASES):
        options.error(f"there is no {min(unknown)}. Choose among {', '.join(CASES)}")
    rows = [row(case, given) for case in given.cases]
    print(Table(("case", "trial 0", "with trials", "gain (95%, paired)", "winning trial"), rows))


if __name__ == "__main__":
    main()
