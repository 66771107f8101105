"""Which changes to gptq help: measured KL by domain, with uniform 4-bit weights under each variant.

Calibration is on wiki.valid.raw. KL is measured on the part of it that the analysis set aside, and on the
model's own text of other domains, so the defaults are chosen without the benchmarks' evaluation text.
"""

import time
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from shared import parser

import workbench as wb
from workbench.console import table
from workbench.rounding.hessians import Hessians
from workbench.running.divergence import Reference
from workbench.running.runner import Runner
from workbench.running.sampling import own_text
from workbench.running.skeleton import load_tokenizer
from workbench.running.weights import RoundedWeights
from workbench.schemes import gptq
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.scheme import Scheme

GRID = SymmetricGrid(Scheme(4, 64))


class Variant(NamedTuple):
    temper: float = 0.5
    damping: float = 0.1
    refit: bool = True
    fed_forward: bool = False


BASE = Variant()
VARIANTS = [
    BASE,
    *(Variant(damping=damping) for damping in (0.01, 0.3)),
    Variant(refit=False),
    Variant(fed_forward=True),
    *(Variant(temper=temper) for temper in (0.0, 1.0)),
]


def matrices(runner: Runner, sens: wb.Sensitivity, temper: float) -> dict:
    text = Hessians(runner, sens.text["calibration"].tokens, sens.statistics.token_weights, temper)
    found = {}
    for block in range(len(runner.blocks)):
        layers = [layer for layer in sens.layers if layer.block == block]
        text.advance(block, layers)
        found |= {layer: text.of(layer) for layer in layers}
    return found


def rounded(runner: Runner, hessians: dict, variant: Variant) -> RoundedWeights:
    refit = gptq.refit_scales if variant.refit else lambda weight, levels, scales, *_: scales
    results, alike = {}, {}
    for layer in hessians:
        alike.setdefault((layer.rows, layer.columns, layer.block // 3), []).append(layer)
    with mock.patch.object(gptq, "refit_scales", refit):
        for layers in alike.values():
            factors = [gptq.factorise(hessians[layer], variant.damping) for layer in layers]
            solved = gptq.gptq([runner.reader.weight(layer) for layer in layers], [GRID] * len(layers), factors)
            results |= dict(zip(layers, solved, strict=True))
    assignment = {layer.name: GRID.scheme for layer in results}
    return RoundedWeights(runner.reader, assignment, lambda layer, _: results[layer].values())


@torch.no_grad()
def main() -> None:
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=16)
    args = options.parse_args()
    sens = wb.analyze(args.model, args.data / "wiki.valid.raw", args.samples, group_sizes=(64,))
    runner = Runner(sens.source(), "cpu")
    own = own_text(runner, load_tokenizer(runner.source, False), 8, 256, seed=7)
    own = own.take([i for i, domain in enumerate(own.domains) if domain != "prose"])
    wiki = sens.text["validation"].tokens[:4]
    domains = np.array(["wiki"] * len(wiki) + list(own.domains))
    reference = Reference(runner, np.concatenate([wiki, own.tokens]))

    rows, hessians, collected, base = [], {}, None, None
    for variant in VARIANTS:
        began = time.perf_counter()
        if collected != (variant.temper, variant.fed_forward):
            # Fed forward: each layer sees the inputs that the rounded layers before it produce.
            runner.use(base if variant.fed_forward else runner.original)
            hessians, collected = matrices(runner, sens, variant.temper), (variant.temper, variant.fed_forward)
        weights = rounded(runner, hessians, variant)
        base = base or weights
        kl = reference.compare(weights).kl.mean(1)
        by_domain = [kl[domains == domain].mean() for domain in dict.fromkeys(domains)]
        rows.append((*variant, *(f"{value:.4f}" for value in (*by_domain, np.mean(by_domain)))))
        print(*rows[-1], f"{time.perf_counter() - began:.0f} s", flush=True)
    print(table((*Variant._fields, *dict.fromkeys(domains), "mean"), rows))


if __name__ == "__main__":
    main()
