"""The analysis: its speed beside AutoScheme's scoring, and how well it ranks layers.

Both tools score 4 and 8 bits in groups of 64, in float32, on the same 16 x 256 tokens. Our time includes
loading the weights; AutoScheme's is its scoring step alone. Neither includes imports.
"""

import json
import os
import sys
import time
from pathlib import Path

from shared import last_json, measure, parser
from texts import WIKI_VALID, Texts

import workbench as wb
from workbench.model.model import Model, ModelReference
from workbench.runtime.settings import Runtime


def main() -> None:
    options = parser(__doc__)
    options.add_argument("part", choices=("speed", "ranking"))
    args = options.parse_args()
    os.environ["WORKBENCH_DTYPE"] = "float32"
    settings = {"text": Texts(args.data, args.out).file(WIKI_VALID), "samples": 16, "group_sizes": (64,)}
    if args.part == "ranking":
        audit = wb.analyze(args.model, **settings).audit(40)
        correlation = audit["predicted_kl"].corr(audit["measured_kl"], method="spearman")
        ratio = (audit["measured_kl"] / audit["predicted_kl"]).median()
        print(f"{audit.to_string()}\nRank correlation {correlation:.3f}; median measured over predicted {ratio:.2f}")
        return

    analyze, model = wb.analyze, Model(ModelReference(args.model), Runtime.of("cpu"))
    tokenizer, _ = model.tokenizer, model.runner  # Imports the model's code, and reads no weights.
    began = time.perf_counter()
    sensitivity = analyze(args.model, **settings, device="cpu", cache=False)
    ours = time.perf_counter() - began

    # The peer takes text and cuts it to length. A few more words guard against a shorter second tokenization.
    texts = [tokenizer.decode(row) + " and so on" for row in sensitivity.text["calibration"].tokens]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "sequences.json").write_text(json.dumps(texts))
    script = Path(__file__).with_name("peer_autoscheme.py")
    peer = last_json(measure(sys.executable, script, args.model, "--sequences", args.out / "sequences.json").output)
    seconds = peer["scoring_seconds"]
    print(f"ours {ours:.1f} s, AutoScheme {seconds:.1f} s on {peer['threads']} threads: {seconds / ours:.2f} times")


if __name__ == "__main__":
    main()
