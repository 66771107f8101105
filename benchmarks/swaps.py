"""At 2 to 2.5 bits, where errors stop adding: trial 0 against a search's trials, and against swaps between layers.

A swap makes one layer dearer to narrow and another cheaper, and the knapsack then keeps the budget. It stays if it
lowers the KL on the validation text. All three files have `gptq`, and are scored on fresh text.
"""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from entrants import CHECKPOINT, Entrants
from scoring import Scorer, gain, size_of
from shared import Measured, parser
from texts import Texts, spaced_sequences

import workbench as wb
from workbench.recipe.provenance import Provenance
from workbench.searching.evaluator import TrialEvaluator, trial_evaluator
from workbench.util.console import Table

_BITS = (2, 3, 4, 5, 6, 8)
_PUSH = 1.8  # On a swapped layer's costs. That moves it by about one type.


def swapped(evaluator: TrialEvaluator, budget: int, count: int) -> tuple[list[int], int]:
    """Return the best choice after so many different swaps were measured, and how many of them stayed."""
    allocator, pruner = evaluator.allocator, optuna.pruners.WilcoxonPruner(p_threshold=0.26)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=pruner)
    free = [number for number, own in enumerate(allocator.space.decisions) if not own.pinned]
    factors, best, tried, kept = np.ones(len(allocator.costs)), allocator.solve(budget), [], -1
    while len(tried) <= count and len(study.trials) < 20 * count:
        trial, own = study.ask(), factors.copy()
        for name, push in (("wider", _PUSH), ("narrower", 1 / _PUSH)) if tried else ():
            own[trial.suggest_categorical(name, free)] *= push
        choice = allocator.solve(budget, [costs * factor for costs, factor in zip(allocator.costs, own, strict=True)])
        if choice in tried:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        tried.append(choice)
        for step, kl in enumerate(evaluator.sequences(allocator.space.assignment(choice))):
            trial.report(kl, step)
            if step % 2 and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, evaluator.kl(choice))
            if study.best_trial.number == trial.number:
                factors, best, kept = own, choice, kept + 1
    return best, kept


def with_swaps(entrants: Entrants, budget: str, pins: dict[str, int], count: int, folder: Path) -> list[Measured]:
    found = wb.search(
        wb.Sensitivity.load(entrants.analysis), budget, bits=_BITS, pins=pins, target="gguf", rounding="gptq", trials=0
    )
    with trial_evaluator(entrants.model, found.allocator, found.allocator.shortlist(found.budget)) as evaluator:
        choice, kept = swapped(evaluator, found.budget, count)
        evaluator.allocator.recipe(choice, Provenance()).save(folder / "recipe.json")
    print(f"{kept} of {count} swaps stayed.")
    return entrants.replayed(folder / "recipe.json", folder)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--bits", type=float, default=2.35, help="per weight of the blocks. The embedding has 8")
    options.add_argument("--trials", type=int, default=12)
    options.add_argument("--swaps", type=int, default=60)
    given = options.parse_args()
    out, texts = given.out / "low-bits" / given.model.rpartition("/")[2], Texts(given.data, given.out)
    os.environ["WORKBENCH_CACHE"] = str(out / "cache")
    entrants = Entrants(given.model, out, ())
    tokenizer, layers = entrants.model.tokenizer, entrants.model.layout.layers
    embedding = next(layer for layer in layers if layer.is_input_embedding)
    blocks = sum(layer.weights for layer in layers if layer.in_decoder)
    budget = f"{np.average([given.bits, 8.5], weights=[blocks, embedding.weights]):.3f}bpw"
    search = "--target", "gguf", "--budget", budget, "--bits", ",".join(map(str, _BITS)), "--rounding", "gptq"
    search += "--pin", f"{embedding.name}=8"
    makers = {
        "trial-0": partial(entrants.ours, (*search, "--trials", 1)),
        "trials": partial(entrants.ours, (*search, "--trials", given.trials)),
        "swaps": partial(with_swaps, entrants, budget, {embedding.name: 8}, given.swaps),
    }
    folders = [entrants.folder(f"{given.bits}-{name}", make) for name, make in makers.items()]
    scorer = Scorer(entrants.model, spaced_sequences(texts.domains(tokenizer), tokenizer))
    kl = {folder: scorer.kl(folder / CHECKPOINT) for folder in folders}
    rows = [
        (x.name, f"{size_of(x / CHECKPOINT):,}", f"{np.mean(kl[x]):.4f}", gain(kl[folders[0]], kl[x])) for x in folders
    ]
    print(Table(("file", "bytes", "KL", "gain over trial 0 (95%, paired)"), rows))
    print(
        f"Trial {json.loads((folders[1] / 'recipe.json').read_text())['provenance']['winning_trial']} won the search."
    )


if __name__ == "__main__":
    main()
