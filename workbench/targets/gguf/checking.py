"""What llama.cpp would refuse or get wrong in a GGUF file. A damaged header is refused when it is opened."""

from pathlib import Path

import numpy as np

from workbench.targets.findings import Finding, findings_by
from workbench.targets.gguf.files import GgufFiles
from workbench.targets.gguf.header import GgufTensor, Items
from workbench.targets.gguf.metadata import ARCHITECTURES
from workbench.targets.gguf.names import EMBEDDING, block_of
from workbench.targets.gguf.types import block_size

# Where a block has its float16 scales, in bytes. A float is a block of one weight.
_SCALE_PLACES = {
    **dict.fromkeys(("f16", "q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs", "iq1_s"), (0,)),
    **dict.fromkeys(("iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), (0,)),
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 2)),
    **{"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,), "bf16": (0,), "f32": (2,)},
}
_CHUNK_BLOCKS = 2**18
_AGAIN = "Download or write the file again."


def header_faults(files: GgufFiles) -> dict[str, str]:
    """By key or tensor, why llama.cpp would not load the file."""
    needed = ["block_count", "context_length", "embedding_length"]
    if files.architecture in ARCHITECTURES.values():
        epsilon = "layer_norm_epsilon" if files.architecture == "gpt2" else "layer_norm_rms_epsilon"
        needed += ["attention.head_count", f"attention.{epsilon}"]
    keys, vocabulary = [f"{files.architecture}.{key}" for key in needed], files.value("tokenizer.ggml.model")
    lists = () if vocabulary in ("none", "no_vocab") else ("tokens", "merges") if vocabulary == "gpt2" else ("tokens",)
    absent = (key for key in (*keys, *(f"tokenizer.ggml.{x}" for x in ("model", *lists))) if key not in files.fields)
    faults = dict.fromkeys(absent, "llama.cpp needs this key, and the file lacks it")
    blocks, held = files.value(keys[0]), max((block_of(name, 10**6) or 0) + 1 for name in files.listed)
    if isinstance(blocks, int) and blocks != held:
        faults[keys[0]] = f"it is {blocks}, and the file has tensors of {held} blocks"
    tokens, embedding = files.value("tokenizer.ggml.tokens"), files.listed[EMBEDDING]
    if isinstance(tokens, Items) and tokens.length != embedding.rows:
        faults[EMBEDDING] = f"it has {embedding.rows:,} rows for {tokens.length:,} tokens"
    return faults


def file_findings(path: Path) -> list[Finding]:
    faults = header_faults(files := GgufFiles(path))
    for tensor in (tensor for tensor in files.listed.values() if not _is_finite(files, tensor)):
        faults[tensor.name] = "some of its scales or values are NaN or infinite, and so the model's output will be"
    findings = findings_by("error", faults, _AGAIN)
    if files.value("tokenizer.ggml.model") == "gpt2" and files.value("tokenizer.ggml.pre") in (None, "default"):
        problem = (
            "the file names no pre-tokenizer, so llama.cpp may split text otherwise than the model was trained on."
        )
        findings.append(Finding("warning", "tokenizer.ggml.pre", problem, "Convert the model again."))
    return findings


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
