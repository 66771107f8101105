"""`analyze`: from a model and some text to a Sensitivity."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.source import Source, file_hash
from workbench.errors import WorkbenchError, warn
from workbench.model.memory import memory_limit
from workbench.model.runner import Runner
from workbench.model.sampling import own_text
from workbench.model.skeleton import load_tokenizer, require_runnable
from workbench.runtime import distributed as ranks
from workbench.runtime.devices import choose_device, compute_dtype
from workbench.schemes.scheme import DEFAULT_BITS, DEFAULT_GROUP_SIZES
from workbench.sensitivity import cache as analyses
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.priors import DATA_FREE, role_priors
from workbench.sensitivity.probe import probe
from workbench.sensitivity.savepoint import Savepoint, discard_savepoints
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.text.documents import Domain, Text, read_domains
from workbench.text.windows import Windows, split_sizes, split_text, split_windows
from workbench.util.files import PathLike, cache_folder, digest, require_disk
from workbench.util.names import brief

METHOD_VERSION = 1  # Raise it when a change makes cached analyses stale.


def analyze(
    model: PathLike,
    text: Text | None = None,
    samples: int = 32,
    seq_len: int = 256,
    device: str = "auto",
    cache: bool = True,
    *,
    bits: Sequence[int] = DEFAULT_BITS,
    group_sizes: Sequence[int] = DEFAULT_GROUP_SIZES,
    data_free: bool = False,
    max_memory: str | int | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Sensitivity:
    """Predict each layer's KL, in nats per token, from one forward and backward pass over `samples` windows.

    `text` is files, folders or strings; by default the model writes its own. More windows are set aside for
    the search and the evaluation. `bits` and `group_sizes` are scored now; others when a search asks for them.
    A model that needs more than `max_memory` (by default, what is free) is run one block at a time.
    With `data_free` the model is not run at all: costs are estimated from weight error and role priors.
    """
    chosen_device, target = choose_device(device), target_named("autoround")
    menu = target.menu(bits, group_sizes) or target.menu(DEFAULT_BITS, DEFAULT_GROUP_SIZES)
    if data_free and text is not None:
        raise WorkbenchError("A data-free analysis reads no text. Leave out --text or --data-free.")
    domains = None if text is None else read_domains(text)
    limit = memory_limit(max_memory)
    source = Source(model)
    layout = source.layout
    if data_free:
        key = digest(METHOD_VERSION, source.fingerprint, DATA_FREE)
        provenance = _provenance(source, key, {"text": "none", "method": DATA_FREE})
        sensitivity = (cache and analyses.stored(key)) or Sensitivity(layout, role_priors(layout), {}, provenance, "")
    else:
        settings = {"samples": samples, "seq_len": seq_len, "seed": seed}
        sensitivity = _measured(source, domains, settings, chosen_device, cache, trust_remote_code, limit)
    # The same weights may have been analysed under another name.
    sensitivity = replace(sensitivity, layout=layout, location=source.location)

    # Embeddings are scored too, for the targets that quantize them.
    fitting = {layer: [s for s in menu if layer.columns % s.group(layer.columns) == 0] for layer in sensitivity.layers}
    if not any(fitting.values()):
        fitting = {layer: target.menu(DEFAULT_BITS, [-1]) for layer in fitting}
    if ranks.current().first and sensitivity.unscored(fitting):
        sensitivity = sensitivity.with_scores(target, fitting, source, device)
        analyses.remember(sensitivity, on_disk=cache)
        discard_savepoints(sensitivity.provenance["analysis"])
    if not data_free:
        _warn_of_unreached(sensitivity)
    return sensitivity


def _measured(
    source: Source,
    domains: list[Domain] | None,
    settings: dict[str, int],
    device: torch.device,
    cache: bool,
    trust_remote_code: bool,
    max_memory: int | None,
) -> Sensitivity:
    layout, team = source.layout, ranks.current()
    require_counts(layout, **settings)
    require_runnable(layout, trust_remote_code)
    tokenizer = load_tokenizer(source, trust_remote_code)
    samples, seq_len, seed = settings.values()
    splits = None if domains is None else split_text(domains, tokenizer, samples, seq_len, seed)
    key = digest(METHOD_VERSION, source.fingerprint, _text_key(source, splits), settings, compute_dtype(device))
    stored = analyses.stored(key) if cache else None
    if team.all(stored is not None) and stored:
        return stored

    runner = Runner(source, device, trust_remote_code, max_memory)
    if runner.streamed:
        require_disk(cache_folder(), runner.forecast(samples * seq_len).spilled, "Spilling activations")
    if splits is None:
        sizes = split_sizes(samples)
        splits = split_windows(_own_text(runner, tokenizer, sum(sizes.values()), seq_len, seed, key), sizes)
    _require_known_tokens(layout, splits)
    kept = BlockGradients(key, "calibration") if cache else None
    statistics = probe(runner, splits["calibration"], seed, key=key, ranks=team, kept=kept)
    text = "own" if domains is None else [domain.name for domain in domains]
    return Sensitivity(layout, statistics, splits, _provenance(source, key, {"text": text, **settings}), "")


def _own_text(runner: Runner, tokenizer: Any, count: int, length: int, seed: int, key: str) -> Windows:
    """Written once: a resumed pass must go on with the very same tokens."""
    savepoint, team = Savepoint(f"{key}-text"), ranks.current()
    saved = dict(savepoint.load())
    if team.all(bool(saved)):
        return Windows(saved["tokens"], tuple(saved["domains"].tolist()))
    windows = own_text(runner, tokenizer, count, length, seed, team)
    savepoint.save({"tokens": windows.tokens, "domains": np.array(windows.domains)}.items())
    return windows


def _provenance(source: Source, key: str, calibration: dict[str, Any]) -> dict[str, Any]:
    versions = {name: version(name) for name in ("mixed-precision-workbench", "torch", "transformers")}
    return {"fingerprint": source.fingerprint, "analysis": key, "calibration": calibration, "versions": versions}


def _text_key(source: Source, splits: dict[str, Windows] | None) -> Any:
    if splits is not None:
        return [(windows.tokens.tolist(), windows.domains) for windows in splits.values()]
    words = ("token", "vocab", "merges", "chat_template")
    return [file_hash(source.fetch(file)) for file in source.side_files if any(word in file for word in words)]


def require_counts(layout: Layout, samples: int, seq_len: int, seed: int) -> None:
    if samples < 2 or seq_len < 8 or seed < 0:
        raise WorkbenchError("Use at least 2 samples, a --seq-len of at least 8, and a seed of 0 or more.")
    longest = layout.setting("max_position_embeddings") or layout.setting("n_positions")
    if isinstance(longest, int) and seq_len > longest:
        raise WorkbenchError(f"{layout.name} reads at most {longest} tokens at once. Lower --seq-len.")


def _require_known_tokens(layout: Layout, splits: dict[str, Windows]) -> None:
    vocabulary = max((layer.rows for layer in layout.layers if layer.kind == "embedding"), default=2**31)
    if max(int(windows.tokens.max()) for windows in splits.values()) >= vocabulary:
        raise WorkbenchError(f"The tokenizer has tokens that {layout.name} lacks. Use the model's own tokenizer.")


def _warn_of_unreached(sensitivity: Sensitivity) -> None:
    coverage = sensitivity.statistics.coverage
    if experts := {x.name.rpartition(".")[0] for x in sensitivity.layers if not coverage[x.name]}:
        warn(
            f"No calibration token reached {brief(sorted(experts))}. Their scores are estimated from their "
            "siblings', and they are rounded without statistics. More samples or more varied text would help."
        )
