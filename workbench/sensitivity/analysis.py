"""`analyze`: from a model and some text to a Sensitivity."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.source import Source, file_hash
from workbench.devices import choose_device, compute_dtype
from workbench.errors import WorkbenchError, warn
from workbench.files import PathLike, digest
from workbench.names import brief
from workbench.running.runner import Runner
from workbench.running.sampling import own_text
from workbench.running.skeleton import load_tokenizer, require_runnable
from workbench.schemes.scheme import DEFAULT_BITS, DEFAULT_GROUP_SIZES
from workbench.sensitivity import cache as analyses
from workbench.sensitivity.probe import probe
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.text.documents import Text, read_domains
from workbench.text.windows import Windows, deal, split_sizes, split_text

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
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Sensitivity:
    """Predict each layer's KL, in nats a token, from one forward and backward pass over `samples` windows.

    `text` is files, folders or strings; by default the model writes its own. More windows are set aside for
    the search and the evaluation. `bits` and `group_sizes` are scored now; others when a search asks for them.
    """
    chosen_device, target = choose_device(device), target_named("autoround")
    menu = target.menu(bits, group_sizes) or target.menu(DEFAULT_BITS, DEFAULT_GROUP_SIZES)
    domains = None if text is None else read_domains(text)
    source = Source(model)
    layout = source.layout
    require_counts(layout, samples, seq_len, seed)
    require_runnable(layout, trust_remote_code)
    tokenizer = load_tokenizer(source, trust_remote_code)
    splits = None if domains is None else split_text(domains, tokenizer, samples, seq_len, seed)
    settings = {"samples": samples, "seq_len": seq_len, "seed": seed}
    key = digest(METHOD_VERSION, source.fingerprint, _text_key(source, splits), settings, compute_dtype(chosen_device))

    sensitivity = analyses.stored(key) if cache else None
    if sensitivity is None:
        runner = Runner(source, chosen_device, trust_remote_code)
        if splits is None:
            sizes = split_sizes(samples)
            splits = deal(own_text(runner, tokenizer, sum(sizes.values()), seq_len, seed), sizes)
        _require_known_tokens(layout, splits)
        provenance = {
            "fingerprint": source.fingerprint,
            "analysis": key,
            "calibration": {"text": "own" if domains is None else [d.name for d in domains], **settings},
            "versions": {name: version(name) for name in ("mixed-precision-workbench", "torch", "transformers")},
        }
        sensitivity = Sensitivity(layout, probe(runner, splits["calibration"], seed), splits, provenance, "")
    # The same weights may have been analysed under another name.
    sensitivity = replace(sensitivity, layout=layout, location=source.location)

    # Embeddings are scored too, for the targets that quantize them.
    fitting = {layer: [s for s in menu if layer.columns % s.group(layer.columns) == 0] for layer in sensitivity.layers}
    if not any(fitting.values()):
        fitting = {layer: target.menu(DEFAULT_BITS, [-1]) for layer in fitting}
    if sensitivity.unscored(fitting):
        sensitivity = sensitivity.with_scores(target, fitting, source, device)
        analyses.remember(sensitivity, on_disk=cache)
    _warn_of_unreached(sensitivity)
    return sensitivity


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
