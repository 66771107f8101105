"""Load checkpoints in transformers, and compare their logits with those of the weights that we decode.

Run as a script, since auto-round patches transformers for the rest of its process:

    python tests/support/real_loader.py SOURCE CHECKPOINT [SOURCE CHECKPOINT ...]

Prints a JSON list: for each pair, the loader's complaints and relative L2 errors of the logits.
"""

import json
import subprocess
import sys
import traceback
from pathlib import Path

import torch

TOKENS = torch.arange(5, 245, 10)[None]


def in_subprocess(*pairs):
    command = [sys.executable, __file__, *(str(path) for pair in pairs for path in pair)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def expected_logits(source, checkpoint):
    from workbench.model.checkpoint_weights import CheckpointWeights
    from workbench.model.model import opened
    from workbench.runtime.settings import Runtime

    with opened(source, None, Runtime.of("cpu")) as model:
        original = model.runner.whole()(input_ids=TOKENS).logits.float()
        written = CheckpointWeights(Path(checkpoint), model)
        runner = model.matching(written.layout).runner
        with runner.using(written):
            return original, runner.whole()(input_ids=TOKENS).logits.float()


def compare(checkpoint, original, expected):
    import transformers

    sees = "vision_config" in json.loads((Path(checkpoint) / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, info = auto.from_pretrained(checkpoint, device_map="cpu", output_loading_info=True)
    # In float32, so that rounding noise cannot hide a wrong layer or flip an expert.
    logits = torch.nn.Module.float(model)(input_ids=TOKENS).logits.float()
    return {
        "complaints": sorted(f"{kind}: {item}" for kind, items in info.items() for item in items),
        "error": float((logits - expected).norm() / expected.norm()),
        "error_from_source": float((logits - original).norm() / original.norm()),
    }


@torch.no_grad()
def main():
    pairs = list(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    references = [expected_logits(*pair) for pair in pairs]  # All before auto-round is imported.
    results = []
    for (_, checkpoint), reference in zip(pairs, references, strict=True):
        try:
            results.append(compare(checkpoint, *reference))
        except Exception:
            results.append({"complaints": [traceback.format_exc()[-1500:]]})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
