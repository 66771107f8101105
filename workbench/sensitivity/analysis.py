"""`analyze`: from a model and some text to a Sensitivity."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, warn
from workbench.model.model import AnyModel, Model, ModelReference, opened
from workbench.model.sampling import own_text
from workbench.recipe.provenance import DATA_FREE, NO_TEXT, OWN_TEXT, Calibration, Provenance, without
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import DEFAULT_BITS, DEFAULT_GROUP_SIZES
from workbench.sensitivity.cache import store_analysis, stored_analysis
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.priors import role_priors
from workbench.sensitivity.probe import probe
from workbench.sensitivity.savepoint import Savepoint, discard_savepoints
from workbench.sensitivity.scoring import score_schemes
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.text.documents import Domain, Text, read_domains
from workbench.text.windows import Windows, split_sizes, split_text, split_windows
from workbench.util.docstrings import with_shared_options
from workbench.util.files import digest, require_disk
from workbench.util.names import brief

METHOD_VERSION = 1  # Raise it when a change makes cached analyses stale.


@with_shared_options
def analyze(
    model: AnyModel,
    text: Text | None = None,
    samples: int = 32,
    seq_len: int = 256,
    device: str = "auto",
    cache: bool = True,
    *,
    tokenizer: Any = None,
    bits: Sequence[int] = DEFAULT_BITS,
    group_sizes: Sequence[int] = DEFAULT_GROUP_SIZES,
    data_free: bool = False,
    max_memory: str | int | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Sensitivity:
    """Predict each layer's KL, in nats per token, from one forward and one backward pass.

    Args:
        cache: False measures again, even if this model and text were analysed before.
        bits: The widths to score now. Others are scored when a search asks for them.
        group_sizes: The group sizes to score now; -1 is a whole row.
        data_free: Do not run the model, and estimate costs from weight error and role priors.

    Returns:
        A `Sensitivity`. It refers to a model that was given in memory, so later stages need no `model=`.

    Raises:
        WorkbenchError: If the model cannot be read or run, or the text is unreadable or too short.

    Example:
        >>> sens = wb.analyze(model, samples=4, seq_len=32)
        >>> sens.domains
        ['prose', 'chat', 'code', 'maths']
    """
    target = target_named("autoround")
    menu = target.rules.menu(bits, group_sizes) or target.rules.menu(DEFAULT_BITS, DEFAULT_GROUP_SIZES)
    if data_free and text is not None:
        raise WorkbenchError("A data-free analysis reads no text. Leave out --text or --data-free.")
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as analysed:
        runtime = analysed.runtime
        runtime.require_device()
        domains = None if text is None else read_domains(text)
        found = (
            _estimated(analysed, cache) if data_free else _measured(analysed, domains, samples, seq_len, seed, cache)
        )
        sensitivity = _pointing_to(analysed, found)

        # Embeddings are scored too, for the targets that quantize them.
        fitting = {x: [s for s in menu if x.columns % s.group(x.columns) == 0] for x in sensitivity.layers}
        if not any(fitting.values()):
            fitting = {layer: target.rules.menu(DEFAULT_BITS, [-1]) for layer in fitting}
        if runtime.ranks.first and sensitivity.unscored(fitting):
            sensitivity = score_schemes(analysed, sensitivity, target, fitting)
            if cache:
                store_analysis(sensitivity, runtime.cache)
            discard_savepoints(runtime.cache, sensitivity.key)
    if not data_free:
        _warn_of_unreached(sensitivity)
    return sensitivity


def _estimated(model: Model, use_cache: bool) -> Sensitivity:
    layout, key = model.layout, digest(METHOD_VERSION, model.source.fingerprint, DATA_FREE)
    if use_cache and (stored := stored_analysis(key, model.runtime.cache)):
        return stored
    return Sensitivity(
        layout, role_priors(layout), {}, _provenance(key, Calibration(text=NO_TEXT, method=DATA_FREE)), ""
    )


def _measured(
    model: Model, domains: list[Domain] | None, samples: int, seq_len: int, seed: int, use_cache: bool
) -> Sensitivity:
    layout, runtime = model.layout, model.runtime
    require_counts(layout, samples, seq_len, seed)
    require_runnable(layout, runtime.trust_remote_code)
    tokenizer = model.tokenizer
    splits = None if domains is None else split_text(domains, tokenizer, samples, seq_len, seed)
    # Stored studies are named after this key, so what goes into it changes only with METHOD_VERSION.
    settings = {"samples": samples, "seq_len": seq_len, "seed": seed}
    key = digest(METHOD_VERSION, model.source.fingerprint, _text_key(model, splits), settings, runtime.dtype)
    stored = stored_analysis(key, runtime.cache) if use_cache else None
    if runtime.ranks.all(stored is not None) and stored:
        return stored

    runner = model.runner
    if runner.streamed:
        require_disk(runtime.cache.folder(), runner.forecast(samples * seq_len).spilled, "Offloading activations")
    if splits is None:
        sizes = split_sizes(samples)
        splits = split_windows(_own_text(model, sum(sizes.values()), seq_len, seed, key), sizes)
    _require_known_tokens(layout, splits)
    gradients = BlockGradients(runtime.cache, key, "calibration") if use_cache else None
    statistics = probe(runner, splits["calibration"], seed, key=key, ranks=runtime.ranks, gradients=gradients)
    text = OWN_TEXT if domains is None else [domain.name for domain in domains]
    calibration = Calibration(text=text, samples=samples, seq_len=seq_len, seed=seed)
    return Sensitivity(layout, statistics, splits, _provenance(key, calibration), "")


def _own_text(model: Model, count: int, length: int, seed: int, key: str) -> Windows:
    """Written once: a resumed pass must go on with the very same tokens."""
    savepoint = Savepoint(model.runtime.cache, f"{key}-text")
    saved = dict(savepoint.load())
    if model.runtime.ranks.all(bool(saved)):
        return Windows(saved["tokens"], tuple(saved["domains"].tolist()))
    windows = own_text(model, count, length, seed)
    savepoint.save({"tokens": windows.tokens, "domains": np.array(windows.domains)}.items())
    return windows


def _provenance(key: str, calibration: Calibration) -> dict[str, Any]:
    versions = {name: version(name) for name in ("mixed-precision-workbench", "torch", "transformers")}
    return Provenance(analysis=key, calibration=calibration).to_json() | {"versions": versions}


def _pointing_to(model: Model, sensitivity: Sensitivity) -> Sensitivity:
    """A cached analysis may have been made of the same weights under another name, or at another commit."""
    source, (given, tokenizer, _) = model.source, model.reference
    lineage = Provenance.of_source(source).lineage
    identity = Provenance(fingerprint=source.fingerprint, content_hash=source.content_hash, lineage=lineage)
    provenance = without(sensitivity.provenance, "lineage") | identity.to_json()
    in_memory = None if source.location and tokenizer is None else ModelReference(source.location or given, tokenizer)
    return replace(
        sensitivity, layout=source.layout, provenance=provenance, location=source.location, in_memory=in_memory
    )


def _text_key(model: Model, splits: dict[str, Windows] | None) -> Any:
    if splits is not None:
        return [(windows.tokens.tolist(), windows.domains) for windows in splits.values()]
    return model.side_files.only("*token*", "*vocab*", "*merges*", "*chat_template*").hashes(model.runtime.cache)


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
