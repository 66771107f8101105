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
from texts import WIKI_VALID, Texts

import workbench as wb
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.runner import Runner
from workbench.model.sampling import own_text
from workbench.model.weights import ReplacedWeights, Weights
from workbench.rounding.hessians import Hessians
from workbench.runtime.settings import Runtime
from workbench.schemes import factors, gptq
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.roundings import GPTQ
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.gradients import BlockGradients
from workbench.text.windows import Windows
from workbench.util.console import table

GRID = SymmetricGrid(Scheme(4, 64))


class Variant(NamedTuple):
    temper: float = 0.5
    damping: float = factors.DAMPING
    least: float = factors.LEAST_DAMPING
    refit: bool = True
    fed_forward: bool = False
    two_sided: bool = False


VARIANTS = {
    "one-sided": Variant(),
    "two-sided": Variant(two_sided=True),
    "mean-damping-0.01": Variant(damping=0, least=0.01),
    "mean-damping-0.1": Variant(damping=0, least=0.1),
    "no-refit": Variant(refit=False),
    "fed-forward": Variant(fed_forward=True),
    "unweighted": Variant(temper=0.0),
    "untempered": Variant(temper=1.0),
}


def matrices(runner: Runner, sens: wb.Sensitivity, variant: Variant) -> dict:
    gradients = BlockGradients(runner.runtime.cache, sens.layout, sens.key, sens.text)
    text, found = Hessians(runner, gradients, "calibration", sens.statistics.token_weights, variant.temper), {}
    for block in range(len(runner.blocks)):
        layers = [layer for layer in sens.layers if layer.block == block]
        two_sided = [x for x in layers if variant.two_sided and GPTQ.needs_output_hessian(x, GRID.scheme, text.tokens)]
        text.advance(block, layers, two_sided)
        outputs = text.output_hessians(two_sided)
        rows = {x: factors.factorise_rows(g[None], 0.1 + 2 * len(g) / text.tokens) for x, g in outputs.items()}
        found |= {layer: (hessian, rows.get(layer)) for layer, hessian in text.input_hessians(layers).items()}
    return found


def rounded(runner: Runner, hessians: dict, variant: Variant) -> Weights:
    refit, values = gptq.refit_scales if variant.refit else lambda weight, levels, scales, *_: scales, {}
    with mock.patch.object(gptq, "refit_scales", refit):
        for layer, (hessian, rows) in hessians.items():
            factor = factors.factorise(hessian[None].clone(), variant.damping, least=variant.least)
            (solved,) = gptq.gptq(
                runner.reader.weight(layer)[None], [GRID], factor, rows if variant.two_sided else None
            )
            values[layer.name] = solved.values()
    return ReplacedWeights(runner.reader, values)


@torch.no_grad()
def main() -> None:
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=16)
    options.add_argument("variants", nargs="*", help=f"to set beside one-sided; default: {' '.join(VARIANTS)}")
    args = options.parse_args()
    sens = wb.analyze(args.model, Texts(args.data, args.out).file(WIKI_VALID), args.samples, group_sizes=(64,))
    model = Model(sens.reference(), Runtime.of("cpu"))
    runner = model.runner
    own = own_text(model, 8, 256, seed=7)
    own = own.take([i for i, domain in enumerate(own.domains) if domain != "prose"])
    wiki = sens.text["validation"].tokens[:4]
    domains = np.array(["wiki"] * len(wiki) + list(own.domains))
    reference = Reference(runner, Windows(np.concatenate([wiki, own.tokens]), tuple(domains)))

    rows, hessians, collected, base = [], {}, None, None
    for name, variant in VARIANTS.items():
        if base and args.variants and name not in args.variants:
            continue
        began = time.perf_counter()
        if collected != (variant.temper, variant.fed_forward):
            # Fed forward: each layer sees the inputs that the rounded layers before it produce.
            with runner.using(base if variant.fed_forward else Weights(runner.reader)):
                hessians = matrices(runner, sens, variant._replace(two_sided=base is None))
            collected = variant.temper, variant.fed_forward
        weights = rounded(runner, hessians, variant)
        base = base or weights
        kl = reference.compare(weights).kl.mean(1)
        by_domain = [kl[domains == domain].mean() for domain in dict.fromkeys(domains)]
        rows.append((name, *(f"{value:.4f}" for value in (*by_domain, np.mean(by_domain)))))
        print(*rows[-1], f"{time.perf_counter() - began:.0f} s", flush=True)
    print(table(("variant", *dict.fromkeys(domains), "mean"), rows))


if __name__ == "__main__":
    main()
