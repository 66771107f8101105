"""`analyze`: from a model and some text to a Sensitivity."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from workbench.checkpoint.architecture import require_runnable
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.side_files import PROCESSOR_FILES
from workbench.errors import TransientError, Wording, WorkbenchError, warn
from workbench.model.memory import FEWEST_SAMPLES, USUAL_LENGTH, default_samples, require_counts
from workbench.model.model import AnyModel, Model, ModelReference, opened
from workbench.model.sampling import (
    Draw,
    TooLargeToWriteError,
    generate_texts,
    held_out_draw,
)
from workbench.recipe.provenance import BUILT_IN_TEXT, NO_TEXT, OWN_TEXT, WITHOUT_TEXT, Calibration, Provenance, without
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import Bits, split_menu
from workbench.schemes.scheme import DEFAULT_BITS, DEFAULT_GROUP_SIZES, FULL
from workbench.sensitivity.gradients import BlockGradients, Savepoint, bulk_key, discard_savepoints
from workbench.sensitivity.lookup import store_analysis, stored_analysis
from workbench.sensitivity.metrics import role_priors
from workbench.sensitivity.probe import probe
from workbench.sensitivity.statistics import Statistics
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.targets.simulated import SIMULATED
from workbench.text.documents import (
    Domain,
    Text,
    built_in_domains,
    public_names,
    read_domains,
    required_names,
    weights_of,
    with_weights,
)
from workbench.text.prompts import OWN_TEXT_VERSION
from workbench.text.seen import SeenText
from workbench.text.sequences import (
    SUPPLEMENT,
    Sequences,
    cut_sequences,
    fixed_test_part,
    split_sequences,
    split_sizes,
    split_text,
)
from workbench.text.templates import Template
from workbench.text.turns import Chat
from workbench.util.files import digest, require_disk
from workbench.util.names import brief
from workbench.util.options import with_shared_options

METHOD_VERSION = 1  # Raise it when a change makes cached analyses stale.
_SPELLING = "spelling"  # A key of the provenance: a hash of the words that its tokens stand for.
_SCORED_AS = "autoround"
_SHORTEST, _BROAD = 4, 3  # The fewest sequences of a user's text that are supplemented, and domains of a broad text.
_USUAL: dict[str, Any] = {"samples": FEWEST_SAMPLES, "seq_len": USUAL_LENGTH, "seed": 0}


@with_shared_options
def analyze(
    model: AnyModel,
    text: Text | Sensitivity | None = None,
    samples: int | None = None,
    seq_len: int = 256,
    device: str = "auto",
    cache: bool = True,
    *,
    tokenizer: Any = None,
    bits: Bits = DEFAULT_BITS,
    group_sizes: Sequence[int] = DEFAULT_GROUP_SIZES,
    data_free: bool = False,
    own_samples: int | None = None,
    max_memory: str | int | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Sensitivity:
    """Predict each layer's KL, in nats per token, from one forward and one backward pass.

    Args:
        cache: False measures again, even if this model and text were analysed before.
        bits: The widths to score now. Others are scored when a search asks for them.
        group_sizes: The group sizes to score now; -1 is a whole row.
        data_free: Do not run the model, and score by the "data-free" metric: weight error with role priors.

    Returns:
        A `Sensitivity`. It refers to a model that was given in memory, so later stages need no `model=`.

    Raises:
        WorkbenchError: If the model cannot be read or run, or the text is unreadable or too short.

    Example:
        >>> sens = wb.analyze(model, samples=5, seq_len=32)
        >>> sens.domains
        ['prose', 'chat', 'code', 'maths', 'languages']
    """
    if data_free and (text is not None or samples is not None or own_samples or seq_len != USUAL_LENGTH):
        raise WorkbenchError(
            "A data-free analysis reads no text. Leave out --text, --samples and --seq-len, or --data-free."
        )
    built_in, custom = (bits, ()) if isinstance(bits, str) else split_menu(bits)
    _require_menu(built_in or DEFAULT_BITS if custom else built_in, group_sizes)
    with opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as analysed:
        asked = Calibration.asked(samples, seq_len, seed, own_samples, WITHOUT_TEXT if data_free else None)
        if (lender := lender_of(text)) and seq_len == USUAL_LENGTH:  # It is the default, and so was not asked for.
            asked = asked.model_copy(update={"seq_len": None})
        found = analyze_as(analysed, lender or text, asked, built_in, group_sizes, cache)
        fitting = {
            x: [s for s in custom if not SIMULATED.rules.why_unsupported(x, s, found.layout)] for x in found.layers
        }
        return found.scored(analysed, SIMULATED, fitting) if custom else found


def lender_of(text: object) -> Sensitivity | None:
    """Return the analysis that was given in place of text, as an object or as its file."""
    (given, *more) = text if isinstance(text, list | tuple) and text else [text]
    is_file = isinstance(given, str | os.PathLike) and str(given).endswith(".npz") and os.path.isfile(given)  # noqa: PTH113 (it never raises)
    if more or not (is_file or isinstance(given, Sensitivity)):
        return None
    if not (lender := Sensitivity.load(given)).text:  # type: ignore[arg-type]
        raise WorkbenchError("A data-free analysis has no text to lend. Give an analysis of text.")
    return lender


def analyze_as(
    model: Model,
    text: Text | Sensitivity | None,
    asked: Calibration,
    bits: Sequence[int] | str,
    group_sizes: Sequence[int],
    cache: bool = True,
) -> Sensitivity:
    """`asked` may be what a recipe recorded, whose weights and version of the model's own text then hold again."""
    target, runtime, model = target_named(_SCORED_AS), model.runtime, model.as_stored
    bits = target.rules.widths if isinstance(bits, str) else bits
    menu = target.rules.menu(bits, group_sizes) or target.rules.menu(DEFAULT_BITS, DEFAULT_GROUP_SIZES)
    runtime.require_device()
    if asked.method == WITHOUT_TEXT:
        found = _estimated(model, cache)
    elif lender := lender_of(text):
        found = _measured_on_borrowed(model, lender, asked, cache)
    else:
        assert not isinstance(text, Sensitivity)
        found = _measured(model, None if text is None else with_weights(read_domains(text), asked), asked, cache)
    sensitivity = _pointing_to(model, found)

    # Embeddings are scored too, for the targets that quantize them.
    fitting = {x: [s for s in menu if x.columns % s.group(x.columns) == 0] for x in sensitivity.layers}
    if not any(fitting.values()):
        fitting = {layer: target.rules.menu(DEFAULT_BITS, [-1]) for layer in fitting}
    if runtime.ranks.first and sensitivity.unscored(fitting):
        runtime.cache.require_writable()
        sensitivity = sensitivity.scored(model, target, fitting)
        if cache:
            store_analysis(sensitivity, runtime.cache)
        discard_savepoints(runtime.cache, sensitivity.key)
    if sensitivity.text:
        _warn_of_unreached(sensitivity)
    if SUPPLEMENT in sensitivity.text and asked.own_samples is None and not lender_of(text):
        _tell_of_supplement(sensitivity)
    return sensitivity


def _require_menu(bits: Sequence[int] | str, group_sizes: Sequence[int]) -> None:
    rules = target_named(_SCORED_AS).rules
    widths = rules.widths if isinstance(bits, str) else set(bits) - {FULL.bits}
    for option, asked, known in (("--bits", widths, rules.widths), ("--group-sizes", group_sizes, rules.group_sizes)):
        if not asked or set(asked) - set(known):
            raise WorkbenchError(
                f"An analysis cannot score {option} {sorted(asked)}. Choose from {', '.join(map(str, known))}. "
                "A search scores any other scheme of its target."
            )


def as_resumed(asked: Calibration, model: Model, file: Path) -> Calibration:
    """Return the settings in `file` if it holds this very analysis of the default text, and else those asked for."""
    facts = Sensitivity.load(file).facts if file.exists() else Provenance()
    earlier = facts.calibration
    if not earlier or earlier.borrowed or earlier.updated(asked) != earlier or facts.is_of_other_weights(model.source):
        return asked
    if earlier.text in (OWN_TEXT, BUILT_IN_TEXT):
        return earlier
    return asked.updated(Calibration(fixed_test=bool(earlier.fixed_test))) if earlier.domains else asked


def _estimated(model: Model, use_cache: bool) -> Sensitivity:
    layout, key = model.settled_layout, digest(METHOD_VERSION, model.source.fingerprint, WITHOUT_TEXT)
    if use_cache and (stored := _stored(key, model)):
        return stored
    return Sensitivity(
        layout,
        Statistics.without_text(role_priors(layout)),
        {},
        _provenance(key, Calibration(text=NO_TEXT, method=WITHOUT_TEXT)),
        "",
    )


def _measured(model: Model, domains: list[Domain] | None, asked: Calibration, use_cache: bool) -> Sensitivity:
    usual = _USUAL | asked.model_dump(include=set(_USUAL), exclude_none=True)
    require_counts(model.layout, *usual.values())
    require_runnable(model.layout, model.runtime.trust_remote_code)
    if domains is not None:
        names, weights = [domain.name for domain in domains], weights_of(domains)
        source = Calibration(text=names, weights=weights or None, public=public_names(domains) or None)
        if asked.supplement != BUILT_IN_TEXT:
            with suppress(TooLargeToWriteError):
                return _measured_on(model, domains, source, asked, use_cache)
        return _measured_on(model, domains, source, asked.updated(Calibration(supplement=BUILT_IN_TEXT)), use_cache)
    if asked.own_samples:
        raise WorkbenchError("--own-samples adds to the text that you give. Pass --text, or use --samples instead.")
    if asked.text != BUILT_IN_TEXT:
        version = _own_text_version(asked)
        with suppress(TooLargeToWriteError):
            source = Calibration(text=OWN_TEXT, text_version=version if version > 1 else None)
            return _measured_on(model, None, source, asked, use_cache)
        warn(
            f"{model.layout.name} does not fit in memory whole, so it cannot write its own text, and the built-in text "
            "is used. Text like that which the model will see is better: pass it with --text."
        )
        asked = asked.model_copy(update={"text": None})
    return _measured_on(model, built_in_domains(model.tokenizer), Calibration(text=BUILT_IN_TEXT), asked, use_cache)


def _measured_on(
    model: Model, domains: list[Domain] | None, source: Calibration, asked: Calibration, use_cache: bool
) -> Sensitivity:
    """Analyze the text, or without `domains`, on the model's own text."""
    runtime, prompts_version = model.runtime, source.text_version or 1
    settings = _USUAL | asked.model_dump(include=set(_USUAL), exclude_none=True)
    samples, seq_len, seed = settings.values()
    tokenizer, afforded = model.tokenizer, default_samples(model.layout, runtime.hardware(), seq_len)
    fewest = 2 if source.text == BUILT_IN_TEXT else _SHORTEST if domains and asked.own_samples != 0 else samples
    plans, splits = _plans(asked, samples, afforded, fewest, len(required_names(domains or ()))), None
    # Earlier releases took the test part from the same draw as the others, and their recipes replay that.
    fixed = not asked.is_replay if asked.fixed_test is None else asked.fixed_test
    if domains is not None:
        test = fixed_test_part(domains, tokenizer, seq_len, model.processor, _unseen_by) if fixed else None
        splits = split_text(domains, tokenizer, plans, seq_len, seed, model.processor, _unseen_by, test)
    sizes = {name: len(sequences) for name, sequences in splits.items()} if splits else plans[0]
    samples = settings["samples"] = sizes["calibration"]
    if sizes["validation"] != split_sizes(samples)["validation"]:
        settings["held_out"] = sizes["validation"]
    if domains and source.domains and (added := _own_samples(domains, tokenizer, asked, samples, afforded)):
        settings |= {"own_samples": added, "supplement": asked.supplement or OWN_TEXT}
        if settings["supplement"] == OWN_TEXT:
            settings["text_version"] = prompts_version = _own_text_version(asked)
    # Stored studies are named after this key, so for the same sequences it changes only with METHOD_VERSION.
    text_key = _own_text_key(model, prompts_version) if splits is None else _text_key(model, splits)
    key = digest(METHOD_VERSION, model.source.fingerprint, text_key, settings, runtime.dtype, *_code_key(model))
    calibration = source.updated(Calibration.model_validate(settings | {"fixed_test": fixed or None}))

    def all_text() -> dict[str, Sequences]:
        if splits is not None:
            return splits | ({SUPPLEMENT: _supplement(model, calibration, key)} if calibration.supplement else {})
        drawn = {name: size for name, size in sizes.items() if not fixed or name != "test"}
        parts = {key: Draw(sum(drawn.values()), seed, prompts_version)} | ({None: held_out_draw()} if fixed else {})
        fitted, *test = _own_texts(model, seq_len, parts)
        return split_sequences(fitted, drawn) | ({"test": test[0]} if test else {})

    return _probed(model, key, calibration, all_text, use_cache)


def _measured_on_borrowed(model: Model, lender: Sensitivity, asked: Calibration, use_cache: bool) -> Sensitivity:
    splits, theirs = dict(lender.text), lender.facts.calibration or Calibration()
    counts = {
        name: value for name in ("samples", "seq_len", "own_samples") if (value := getattr(asked, name)) is not None
    }
    if changed := [name for name, value in counts.items() if value != (getattr(theirs, name) or 0)]:
        raise WorkbenchError(Wording(f"An analysis lends its tokens as they are. Leave out {{{changed[0]}}}."))
    require_counts(model.layout, len(splits["calibration"]), splits["test"].tokens.shape[1], seed := asked.seed or 0)
    require_runnable(model.layout, model.runtime.trust_remote_code)
    require_same_tokens(model, lender)
    settings = {"samples": theirs.samples, "seq_len": theirs.seq_len, "seed": seed, "borrowed": True}
    text_key, dtype = _text_key(model, splits), model.runtime.dtype
    key = digest(METHOD_VERSION, model.source.fingerprint, text_key, settings, dtype, *_code_key(model))
    return _probed(model, key, theirs.updated(Calibration.model_validate(settings)), lambda: splits, use_cache)


def require_same_tokens(model: Model, lender: Sensitivity) -> None:
    """Refuse another analysis's tokens if they stand for other words in this model."""
    _require_known_tokens(model.layout, lender.text)
    if lender.provenance.get(_SPELLING) not in (None, _spelling(model, lender.text)):
        raise WorkbenchError(
            f"{model.layout.name} has another tokenizer than the analysis that lends its tokens. Give the text itself."
        )


def _spelling(model: Model, splits: Mapping[str, Sequences]) -> str:
    used = np.unique(np.concatenate([sequences.tokens.ravel() for sequences in splits.values()]))
    return digest(model.tokenizer.convert_ids_to_tokens(used[used < len(model.tokenizer)].tolist()))


def _probed(
    model: Model, key: str, calibration: Calibration, all_text: Callable[[], dict[str, Sequences]], use_cache: bool
) -> Sensitivity:
    """Return the cached analysis of this key, or else run the probe. Only then is the text asked for."""
    runtime, layout, provenance = model.runtime, model.settled_layout, _provenance(key, calibration)
    stored = _stored(key, model) if use_cache else None
    # One from an earlier release lacks the inputs, and may have another test part under the same key.
    if stored and calibration.fixed_test and not (stored.facts.calibration or calibration).fixed_test:
        stored = None
    if runtime.ranks.all(stored is not None) and stored:
        # The same sequences may have been given under names of another origin.
        recorded = calibration.updated(Calibration(fixed_test=(stored.facts.calibration or calibration).fixed_test))
        return replace(stored, provenance={**stored.provenance, "calibration": recorded.to_json()})

    runtime.cache.require_writable()
    runner, seed = model.runner, calibration.seed or 0
    runner.prepare(calibration.seq_len or USUAL_LENGTH)
    splits = all_text()
    provenance[_SPELLING] = _spelling(model, splits)
    probed = sum(len(own) for name, own in splits.items() if name in ("calibration", SUPPLEMENT, "validation"))
    spilled = runner.planner.spilled(runner.plan, probed)
    require_disk(runtime.cache.folder(), spilled // runtime.ranks.size, "Offloading activations")
    _require_known_tokens(layout, splits)
    gradients = BlockGradients(runtime.cache, layout, key, splits) if use_cache else None
    # With the tokens in its name, so that a pass never goes on with other text of the model's own.
    resumed_as = f"{key}-{bulk_key(key, splits)}"
    with model.source.hashing_in_passing() if runner.streamed else nullcontext():
        statistics = probe(
            runner, splits["calibration"], seed, resumed_as, runtime.ranks, gradients, splits.get(SUPPLEMENT)
        )
    return Sensitivity(layout, statistics.weighted(splits["calibration"]), splits, provenance, "")


def _own_samples(domains: Sequence[Domain], tokenizer: Any, asked: Calibration, samples: int, afforded: int) -> int:
    """Return how many sequences to add to the user's: what short text lacks, and a quarter more if it is narrow."""
    if asked.own_samples is not None or asked.samples is not None:
        return asked.own_samples or 0
    has_chats = any(isinstance(document, Chat) for domain in domains for document in domain.documents)
    is_narrow = len(domains) < _BROAD or (Template(tokenizer).exists and not has_chats)
    return max(afforded - samples, afforded // 4 if is_narrow else 0)


def _supplement(model: Model, settings: Calibration, key: str) -> Sequences:
    count, length, seed = settings.own_samples or 0, settings.seq_len or USUAL_LENGTH, settings.seed or 0
    if settings.supplement == BUILT_IN_TEXT:
        return cut_sequences(built_in_domains(model.tokenizer), model.tokenizer, count, length, seed)
    return _own_texts(model, length, {key: Draw(count, seed, settings.text_version or 1)})[0]


def _tell_of_supplement(sensitivity: Sensitivity) -> None:
    is_built_in = (sensitivity.facts.calibration or Calibration()).supplement == BUILT_IN_TEXT
    kind, text = "the built-in text" if is_built_in else "the model's own text", sensitivity.text
    warn(
        f"gptq gains little from short or narrow text, so it gets {len(text[SUPPLEMENT])} sequences of {kind} beside "
        f"your {len(text['calibration'])}. Predictions and measurements use yours alone. --own-samples 0 adds none."
    )


def _unseen_by(parts: Sequence[Sequences]) -> Callable[[Sequences], bool]:
    seen = SeenText.of(parts)
    return lambda one: not seen.overlaps(one)[0].seen


def _plans(asked: Calibration, samples: int, afforded: int, fewest: int, domains: int) -> list[dict[str, int]]:
    """Return sizes of the splits, the best first, with room in each part for all of the user's `domains`."""
    if asked.is_replay:
        return [split_sizes(samples, max(asked.held_out or 0, domains))]
    halves = [count for shift in range(afforded.bit_length()) if (count := afforded >> shift) > fewest]
    counts = [samples] if asked.samples is not None else [max(count, domains) for count in (*halves, fewest)]
    # Trials that judge each domain are steadier with two sequences of each.
    wide = [split_sizes(count, max(domains, min(2 * domains, count // 2))) for count in counts if domains > 8]
    plans = [*wide, *(split_sizes(count, domains) for count in counts)]
    return [plan for number, plan in enumerate(plans) if plan not in plans[number + 1 :]]


def _stored(key: str, model: Model) -> Sensitivity | None:
    """Return a stored analysis, but not one from a release that saw other layers in these weights."""
    found = stored_analysis(key, model.runtime.cache)
    return found if found and found.layout.layers == model.layout.layers else None


def _own_text_version(asked: Calibration) -> int:
    found = (asked.text_version or 1) if OWN_TEXT in (asked.text, asked.supplement) else OWN_TEXT_VERSION
    if not 1 <= found <= OWN_TEXT_VERSION:
        raise WorkbenchError(
            f"The recipe was calibrated on version {found} of the model's own text, and this release writes up to "
            f"{OWN_TEXT_VERSION}. Upgrade mixed-precision-workbench, or pass --text."
        )
    return found


def own_test_text(model: Model, length: int, draw: Draw) -> Sequences:
    return _own_texts(model, length, {None: draw})[0]


def _own_texts(model: Model, length: int, parts: Mapping[str | None, Draw]) -> list[Sequences]:
    """Write each part once. A resumed pass must go on with the very same tokens, and all analyses share a test text.

    A part under an analysis's key is kept until that is finished, and the one under None for good.
    """
    runtime, places, found = model.runtime, {}, {}
    for key, draw in parts.items():
        places[key] = Savepoint(runtime.cache, key and f"{key}-text")
        if key is None:
            made_by = model.source.fingerprint, _own_text_key(model, draw.version), runtime.dtype, _code_key(model)
            with suppress(TransientError):  # `compare` needs no cache.
                places[key] = Savepoint(runtime.cache, digest(made_by, draw, length), "test-text")
        if runtime.ranks.all(bool(saved := dict(places[key].load()))):
            found[key] = Sequences(saved["tokens"], tuple(saved["domains"].tolist()), counted=saved.get("counted"))
    if missing := {key: draw for key, draw in parts.items() if key not in found}:
        for key, sequences in zip(missing, generate_texts(model, length, list(missing.values())), strict=True):
            arrays = {"tokens": sequences.tokens, "domains": np.array(sequences.domains), "counted": sequences.counted}
            places[key].save((name, array) for name, array in arrays.items() if array is not None)
            found[key] = sequences
    return [found[key] for key in parts]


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


def _text_key(model: Model, splits: dict[str, Sequences]) -> list[Any]:
    key: list[Any] = [(sequences.tokens.tolist(), sequences.domains) for sequences in splits.values()]
    if weights := splits["calibration"].weights:
        key.append(weights)
    if files := [file for sequences in splits.values() for shown in sequences.images for file in shown]:
        key += [hashlib.sha256(file).hexdigest() for file in files]
        key += model.side_files.only(*PROCESSOR_FILES).hashes(model.runtime.cache)
    return key


def _code_key(model: Model) -> list[Any]:
    """Return the hashes of the model's own code, if that is what runs."""
    runs = model.runtime.trust_remote_code and "auto_map" in model.layout.config
    return model.source.side_files.only("*.py").hashes(model.runtime.cache) if runs else []


def _own_text_key(model: Model, prompts_version: int) -> list[Any]:
    files = model.side_files.only("*token*", "*vocab*", "*merges*", "*chat_template*")
    if prompts_version == 1:
        return files.hashes(model.runtime.cache)
    return [prompts_version, *files.hashes(model.runtime.cache)]


def _require_known_tokens(layout: Layout, splits: Mapping[str, Sequences]) -> None:
    vocabulary = max((layer.rows for layer in layout.layers if layer.is_input_embedding), default=2**31)
    if max(int(sequences.tokens.max()) for sequences in splits.values()) >= vocabulary:
        raise WorkbenchError(f"The tokenizer has tokens that {layout.name} lacks. Use the model's own tokenizer.")


def _warn_of_unreached(sensitivity: Sensitivity) -> None:
    coverage = sensitivity.statistics.coverage
    if experts := {x.name.rpartition(".")[0] for x in sensitivity.layers if not coverage[x.name]}:
        warn(
            f"No calibration token reached {brief(sorted(experts))}. Their scores are estimated from their "
            "siblings', and they are rounded without statistics. More samples or more varied text would help."
        )
