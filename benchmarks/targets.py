"""What each target's own menu gives at one budget, under plain rounding and with no trials.

It shares its analysis and its sequences with quality.py. Finished entrants are kept under --out.
"""

import json
from functools import partial

import numpy as np
from entrants import Entrants
from quality import BUDGET, home, scored
from scoring import Scorer
from shared import parser
from texts import Texts, spaced_sequences

from workbench.util.console import Table

MENUS = {
    "autoround": (),
    "mlx": ("--target", "mlx"),
    "compressed-tensors": ("--target", "compressed-tensors"),
    "modelopt": ("--target", "modelopt"),
    "modelopt-8.9": ("--target", "modelopt", "--capability", 8.9),
    "modelopt-a4": ("--target", "modelopt", "--capability", 8.9, "--act-bits", 4),
}


def main() -> None:
    given = parser(__doc__).parse_args()
    entrants, rows = Entrants(given.model, home(given.out, given.model)), []
    tokenizer = entrants.model.tokenizer
    scorer = Scorer(entrants.model, spaced_sequences(Texts(given.data, given.out).domains(tokenizer), tokenizer))
    for name, menu in MENUS.items():
        options = ("--budget", BUDGET, "--rounding", "rtn", "--trials", 0, *menu)
        folder = entrants.folder(f"rtn-{name}", partial(entrants.ours, options))
        row, facts = scored(folder, scorer), json.loads((folder / "recipe.json").read_text())["provenance"]
        rows.append((name, f"{row.bytes:,}", f"{np.mean(row.kl):.4f}", f"{facts['predicted_kl']:.4f}"))
    print(Table(("menu", "bytes", "measured KL", "predicted KL"), rows))


if __name__ == "__main__":
    main()
