"""What llama.cpp would refuse or get wrong in a GGUF file. A damaged header is refused when it is opened."""

import re
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from workbench.errors import WorkbenchError
from workbench.targets.codec import Origin
from workbench.targets.findings import Finding, findings_by
from workbench.targets.gguf.context import IGNORED_WINDOW, LONG_FACTORS, Limit, applied_window, context_limit
from workbench.targets.gguf.families import BY_ARCHITECTURE
from workbench.targets.gguf.files import GgufFiles, GgufTensor, Items
from workbench.targets.gguf.metadata import changed_settings, why_not_runnable
from workbench.targets.gguf.names import EMBEDDING, block_of, block_size
from workbench.targets.gguf.tokenizing import Vocabulary
from workbench.targets.gguf.vocabulary import compared
from workbench.util.names import brief

# Where a block has its float16 scales, in bytes. A float is a block of one weight.
_SCALE_PLACES = {
    **dict.fromkeys(("f16", "q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs", "iq1_s"), (0,)),
    **dict.fromkeys(("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), (0,)),
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 2)),
    **{"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,), "bf16": (0,), "f32": (2,)},
}
_CHUNK_BLOCKS = 2**18
_MARK = re.compile(r"<[^<>\s]{3,60}>|\[/?[A-Z_]{3,30}\]")  # Such as <start_of_turn> and [INST].
_AGAIN = "Download or write the file again."
_NO_KEY, _NO_TENSOR = (f"llama.cpp needs this {kind}, and the file lacks it" for kind in ("key", "tensor"))
_Q_RANK, _LITE_DEPTHS = "deepseek2.attention.q_lora_rank", (26, 27, 48)  # It knows the models without one by depth.


def header_faults(files: GgufFiles) -> dict[str, str]:
    """Return, by key or tensor, why llama.cpp would not load the file."""
    needed = ["block_count", "context_length", "embedding_length"]
    if files.architecture in BY_ARCHITECTURE:
        epsilon = "layer_norm_epsilon" if files.architecture == "gpt2" else "layer_norm_rms_epsilon"
        needed += ["attention.head_count", f"attention.{epsilon}"]
    keys, vocabulary = [f"{files.architecture}.{key}" for key in needed], files.value("tokenizer.ggml.model")
    lists = () if vocabulary in ("none", "no_vocab") else ("tokens", "merges") if vocabulary == "gpt2" else ("tokens",)
    absent = (key for key in (*keys, *(f"tokenizer.ggml.{x}" for x in ("model", *lists))) if key not in files.fields)
    faults = dict.fromkeys(absent, _NO_KEY)
    blocks, held = files.value(keys[0]), max((block_of(name, 10**6) or 0) + 1 for name in files.listed)
    if isinstance(blocks, int) and blocks != held:
        faults[keys[0]] = f"it is {blocks}, and the file has tensors of {held} blocks"
        if files.value(f"{files.architecture}.nextn_predict_layers") == blocks - held:
            faults[keys[0]] += (
                ": the config counts a multi-token predictor that the weights lack, so convert the model with --no-mtp"
            )
    tokens, embedding = files.value("tokenizer.ggml.tokens"), files.listed[EMBEDDING]
    if isinstance(tokens, Items) and tokens.length != embedding.rows:
        faults[EMBEDDING] = f"it has {embedding.rows:,} rows for {tokens.length:,} tokens"
    if files.architecture == "deepseek2" and blocks not in _LITE_DEPTHS and _Q_RANK not in files.fields:
        faults[_Q_RANK] = _NO_KEY
    implied = (name for block in range(min(held, len(files.listed))) for name in _implied_tensors(files, block))
    return faults | {name: _NO_TENSOR for name in implied if name not in files.listed} | _tensor_faults(files, held)


def _implied_tensors(files: GgufFiles, block: int) -> Iterator[str]:
    """Yield those that llama.cpp looks for by the block's kind, which the converter may have misread in the config."""
    architecture, settings = files.architecture, files.settings

    def lacks(key: str) -> bool:
        return isinstance(counts := settings.get(key), list) and counts[block : block + 1] == [0]

    has_one_part = architecture.startswith("nemotron_h") and lacks("feed_forward_length")
    if (architecture in ("granitehybrid", "jamba") or has_one_part) and lacks("attention.head_count_kv"):
        yield f"blk.{block}.ssm_in.weight"
    dense, is_routed = settings.get("leading_dense_block_count", 0), settings.get("expert_count")
    if architecture in ("deepseek2", "glm4moe", "glm-dsa") and is_routed and isinstance(dense, int) and block >= dense:
        yield f"blk.{block}.ffn_gate_inp.weight"
        yield from [f"blk.{block}.exp_probs_b.bias"] * (architecture == "glm4moe")


def _tensor_faults(files: GgufFiles, blocks: int) -> dict[str, str]:
    """Find tensors that llama.cpp does not know, and those that it needs, if the family's blocks are all alike."""
    architecture, faults = files.architecture, {}
    if not ((family := BY_ARCHITECTURE.get(architecture)) and family.in_blocks):
        return {}
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    known = {gguf.TENSOR_NAMES[tensor] for tensor in gguf.MODEL_TENSORS[number]}
    for name in files.listed:
        if re.sub(r"^blk\.\d+", "blk.{bid}", name).rpartition(".")[0] not in known:
            faults[name] = f"a {architecture} model has no such tensor, and llama.cpp refuses a file that holds one"
    wanted = [["output_norm"]]
    for block in range(blocks):
        wanted += [[f"blk.{block}.{name}" for name in kind.split("|")] for kind in family.in_blocks]
    absent = (names[0] for names in wanted if not any(f"{name}.weight" in files.listed for name in names))
    return faults | {f"{name}.weight": _NO_TENSOR for name in absent}


def require_loadable(files: GgufFiles) -> None:
    for place, fault in header_faults(files).items():
        raise WorkbenchError(f"llama.cpp cannot load {files.path}: {place}: {fault}. {_AGAIN}")


def file_findings(path: Path, origin: Origin | None = None) -> list[Finding]:
    """Check a file. With the model that the file is of, its settings and its tokenizer are held to that model's."""
    faults = header_faults(files := GgufFiles(path))
    loads, vocabulary = not faults, Vocabulary.of(files.fields)
    for tensor in (tensor for tensor in files.listed.values() if not _is_finite(files, tensor)):
        faults[tensor.name] = "some of its scales or values are NaN or infinite, and so the model's output will be"
    findings = findings_by("error", faults, _AGAIN)
    if loads:
        wrong = _against_model(files, vocabulary, origin) if origin else _by_itself(files, vocabulary)
        findings += findings_by(
            "error", wrong, "Write it again with `workbench quantize`, which mends or explains this."
        )
    return findings


def _by_itself(files: GgufFiles, vocabulary: Vocabulary) -> dict[str, str | None]:
    faults: dict[str, str | None] = {}
    settings, context = files.settings, files.settings["context_length"]
    window, key = settings.get("attention.sliding_window"), f"{files.architecture}.context_length"
    original = settings.get("rope.scaling.original_context_length")
    factors = [files.values(name) for name in files.listed if name.startswith("rope_factors_")]
    if _is_below(window, context) and not applied_window(files.architecture, settings):
        faults[key] = _too_long(context, Limit(int(window or 0), IGNORED_WINDOW))
    elif _is_below(original, context) and len(factors) == 2 and not factors[0].equal(factors[1]):
        faults[key] = _too_long(context, Limit(int(original or 0), LONG_FACTORS))
    if (vocabulary.model, vocabulary.pre) == ("gpt2", "default"):
        faults["tokenizer.ggml.pre"] = "the file names no pre-tokenizer, so llama.cpp splits text by a guess"
    marks = sorted(set(_MARK.findall(vocabulary.chat_template)) & vocabulary.numbers.keys() - {*vocabulary.special})
    if spelt := [x for x in marks if vocabulary.is_known and vocabulary.numbers[x] not in vocabulary.encode(x)]:
        faults["tokenizer.ggml.token_type"] = f"llama.cpp spells out {brief(spelt)} of the chat template in pieces"
    return faults


def _against_model(files: GgufFiles, vocabulary: Vocabulary, origin: Origin) -> dict[str, str | None]:
    layout, context = origin.source.layout, files.settings["context_length"]
    if reason := why_not_runnable(layout, files.architecture):
        return {files.architecture: f"llama.cpp does not run {layout.name} as transformers does, since {reason}"}
    faults: dict[str, str | None] = dict.fromkeys(changed_settings(files, layout), f"it differs from {layout.name}")
    if (limit := context_limit(layout, files.architecture, files.settings)) and _is_below(limit.tokens, context):
        faults[f"{files.architecture}.context_length"] = _too_long(context, limit)
    lost, others = compared(vocabulary, origin)
    return _by_itself(files, vocabulary) | faults | {"tokenizer": lost or "; ".join(others)}


def _is_below(tokens: object, context: object) -> bool:
    return isinstance(tokens, int) and isinstance(context, int) and 0 < tokens < context


def _too_long(context: int, limit: Limit) -> str:
    return f"it is {context:,}, but only {limit.tokens:,} is right, since {limit.reason}"


def _is_finite(files: GgufFiles, tensor: GgufTensor) -> bool:
    if (places := _SCALE_PLACES.get(tensor.type)) is None:
        return True
    size, exponent = block_size(tensor.type)[1], 0x7F80 if tensor.type in ("bf16", "f32") else 0x7C00
    with files.locate(tensor.name)[0].open("rb") as stream:
        stream.seek(tensor.start)
        for start in range(0, tensor.nbytes, _CHUNK_BLOCKS * size):
            blocks = np.frombuffer(stream.read(min(_CHUNK_BLOCKS * size, tensor.nbytes - start)), "<u2")
            if (blocks.reshape(-1, size // 2)[:, [place // 2 for place in places]] & exponent == exponent).any():
                return False
    return True
