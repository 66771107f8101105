"""An analysis as tables for people to read."""

from typing import TYPE_CHECKING

import numpy as np

from workbench.schemes.roundings import rounding_named
from workbench.util.console import table

if TYPE_CHECKING:
    import pandas as pd

    from workbench.sensitivity.table import Sensitivity


def frame(sens: "Sensitivity", rounding: str) -> "pd.DataFrame":
    import pandas as pd

    statistics, frames = sens.statistics, []
    layers = pd.DataFrame(sens.layers)[["name", "role", "block", "expert", "rows", "columns"]]
    layers = layers.rename(columns={"name": "layer"}).astype({"block": "Int64", "expert": "Int64"})
    layers["tokens"] = [statistics.coverage[layer.name] for layer in sens.layers]
    for scheme in sorted(sens.scores):
        folds = sens.fold_kl(scheme, rounding_named(rounding).name)
        frame = layers.assign(scheme=scheme.label, bits=scheme.bits, group_size=scheme.group_size)
        frame["weight_error"] = sens.weight_errors[scheme]
        frame["kl"], frame["kl_se"] = folds @ statistics.fold_shares, sens.standard_error(folds)
        for domain in sens.domains:
            shares = statistics.fold_shares * (np.array(statistics.fold_domains) == domain)
            frame[f"kl[{domain}]"] = folds[:, shares > 0] @ (shares[shares > 0] / shares.sum())
        frames.append(frame[np.isfinite(sens.scores[scheme][:, 0])])
    return pd.concat(frames, ignore_index=True)


def most_fragile(sens: "Sensitivity") -> str:
    scheme = sens.headline_scheme
    folds = sens.fold_kl(scheme)
    kl, error = folds @ sens.statistics.fold_shares, sens.standard_error(folds)
    order = [i for i in np.argsort(-kl) if sens.layers[i].in_decoder]
    cells = ["overflows" if np.isinf(kl[i]) else f"{kl[i]:.2e} ± {error[i]:.0e}" for i in order[:5]]
    worst = [(sens.layers[i].name, cell) for i, cell in zip(order, cells, strict=False)]
    basis, figure = f"{sum(sens.statistics.fold_tokens):,} tokens of {', '.join(sens.domains)}", "predicted KL"
    if sens.statistics.data_free:
        basis, figure = "data-free estimate (weight error with role priors), not measured", "estimated KL"
        worst = [(name, cell.partition(" ")[0]) for name, cell in worst]
    heading = f"Sensitivity of {sens.layout.name}: {len(sens.layers)} layers, {basis}\n"
    return heading + table(("most fragile", f"{figure} at {scheme.label}, nats"), worst)
