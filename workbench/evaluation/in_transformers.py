"""Running a checkpoint as transformers loads it, in a process of its own.

Quantization libraries patch transformers and can crash, which must not reach the other checkpoints' figures. The job
goes in as JSON. Out come one line of JSON, and then each sequence's logits in float32.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from workbench.checkpoint.decoding import bytes_of
from workbench.errors import WorkbenchError, first_line
from workbench.model.sampling import continuations
from workbench.runtime.devices import return_freed_memory
from workbench.runtime.settings import Runtime
from workbench.text.sequences import Sequences


class Answers:
    def __init__(self, stream: IO[bytes], log: IO[bytes]) -> None:
        self._stream, self._log = stream, log
        opening = json.loads(stream.readline() or "{}")
        if "width" not in opening:
            raise self._failure(opening.get("error"))
        self._width: int = opening["width"]
        self.continuations: list[list[int]] = opening["continuations"]

    def logits(self, tokens: int) -> Tensor:
        """Return the logits of the next tokens."""
        found = torch.empty(tokens, self._width, dtype=torch.float32, device="cpu")
        if self._stream.readinto(bytes_of(found)) != found.nbytes:  # type: ignore[attr-defined]
            raise self._failure(None)
        return found

    def _failure(self, cause: str | None) -> WorkbenchError:
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return WorkbenchError(
            f"transformers does not run it here: {(cause or last or 'its process died')[:400].rstrip('.')}."
        )


@contextmanager
def answers_of(
    folder: Path, sequences: Sequences, prompts: Sequence[Sequence[int]], runtime: Runtime
) -> Iterator[Answers]:
    if sequences.images:
        raise WorkbenchError("A checkpoint that transformers runs is measured on text without images only.")
    job = {"folder": str(folder), "device": str(runtime.device), "trusted": runtime.trust_remote_code}
    job |= {"sequences": sequences.tokens.tolist(), "prompts": prompts}
    return_freed_memory()
    # Offline, since some quantizers would fetch kernels from the Hub and run them. With -P, no file of the working
    # directory is imported.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as log:
        given.write(json.dumps(job).encode())
        given.seek(0)
        command = [sys.executable, "-P", "-m", __name__]
        with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout is not None
            try:
                yield Answers(process.stdout, log)
            finally:
                process.kill()


def _loaded(folder: str, device: str, trusted: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    loader: Any = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    options = {"dtype": torch.float32, "device_map": device, "use_safetensors": True, "output_loading_info": True}
    model, info = loader.from_pretrained(folder, trust_remote_code=trusted, **options)
    for kind in ("missing", "mismatched", "unexpected"):  # It would run with random weights, or without its scales.
        if keys := sorted(map(str, info.get(f"{kind}_keys") or ())):
            raise WorkbenchError(f"it finds {len(keys)} {kind} tensors, such as {keys[0]}")
    return model.eval()


@torch.no_grad()
def _serve() -> None:
    job, out = json.load(sys.stdin), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    device, sequences = torch.device(job["device"]), job["sequences"]

    def logits(sequence: list[int]) -> Tensor:
        return model(input_ids=torch.tensor([sequence], device=device), use_cache=False).logits[0].float().cpu()

    with out:
        try:
            model = _loaded(job["folder"], job["device"], job["trusted"])
            opening = {
                "width": logits(sequences[0][:2]).shape[1],
                "continuations": continuations(model, job["prompts"], device),
            }
        except Exception as error:  # Each quantizer fails in its own way.
            opening, sequences = {"error": first_line(error) or type(error).__name__}, []
        out.write(f"{json.dumps(opening)}\n".encode())
        for sequence in sequences:
            out.write(logits(sequence).contiguous().numpy().data)


if __name__ == "__main__":
    _serve()
