"""One GPU's memory shared between weights and KV cache, beside a 16-bit cache and an all-FP8 one, on long sequences.

It shares its analysis with quality.py. Finished entrants are kept under --out.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from entrants import Entrants
from quality import home, scored
from scoring import Scorer, gain
from shared import Measured, parser
from texts import Texts, spaced_sequences

import workbench as wb
from workbench.checkpoint.attention import attention_modules
from workbench.model.machine import Machine
from workbench.util.console import Table

# A starting recipe is the one way to ask for a given cache, and it needs two trials.
SEARCH = ("--target", "compressed-tensors", "--bits", "all", "--trials", 2)


def all_in_fp8(entrants: Entrants, budget: int, folder: Path) -> list[Measured]:
    plain = wb.search(entrants.analysis, budget, target="compressed-tensors", trials=0).recipe
    cached = plain.layer_map.with_context(fp8_cache=list(attention_modules(entrants.model.layout)))
    replace(plain, layer_map=cached).save(folder / "start.json")
    return entrants.ours((*SEARCH, "--budget", budget, "--start", folder / "start.json"), folder)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--gpu-memory", default="1.9GB", help="the default leaves 210 MB, to suit the default model")
    options.add_argument("--context", type=int, default=4096, help="also the length of the sequences")
    options.add_argument("--sequences", type=int, default=2, help="of each domain")
    given = options.parse_args()
    entrants, machine = Entrants(given.model, home(given.out, given.model)), Machine(given.gpu_memory, given.context)
    layout, tokenizer = entrants.model.layout, entrants.model.tokenizer
    writers = {
        "shared": partial(entrants.ours, (*SEARCH, "--gpu-memory", given.gpu_memory, "--context", given.context)),
        "16-bit": partial(entrants.ours, (*SEARCH, "--budget", machine.weight_budget(layout))),
        "fp8": partial(all_in_fp8, entrants, machine.weight_budget(layout, attention_modules(layout))),
    }
    domains = Texts(given.data, given.out).domains(tokenizer)
    scorer = Scorer(entrants.model, spaced_sequences(domains, tokenizer, given.sequences, given.context))
    rows, shared = [], None
    for name, write in writers.items():
        folder = entrants.folder(f"cache-{given.gpu_memory}-{given.context}-{given.sequences}-{name}", write)
        row, recipe = scored(folder, scorer), wb.Recipe.load(folder / "recipe.json")
        fp8, predicted = recipe.as_written(layout).fp8_cache, recipe.provenance["predicted_kl"]
        sizes = f"{row.bytes:,}", f"{machine.cache(layout, fp8):,}", len(fp8)
        rows.append(
            (name, *sizes, f"{predicted:.4f}", f"{np.mean(row.kl):.4f}", gain(row.kl, shared) if shared else "")
        )
        shared = shared or row.kl
    print(Table(("cache", "weights", "cache", "FP8 blocks", "predicted", "KL", "gain of sharing (95%, paired)"), rows))


if __name__ == "__main__":
    main()
