"""Below four bits: our GGUF files beside llama.cpp's of the same size, with and without `tuned`.

Finished steps are kept under --out. Run `make llama-cpp` first.
"""

from functools import partial

import numpy as np
from entrants import CHECKPOINT, Entrants
from scoring import Scorer, gain, size_of
from shared import parser
from texts import Texts, spaced_sequences

from workbench.util.console import Table


def main() -> None:
    options = parser(__doc__)
    options.add_argument("sizes", nargs="*", default=["IQ2_M", "IQ3_XXS"], help="as llama-quantize names them")
    options.add_argument("--roundings", nargs="+", default=["gptq", "tuned"])
    options.add_argument("--wide-embedding", action="store_true", help="keep the embedding at 8 bits on both sides")
    given = options.parse_args()
    out, texts = given.out / "low-bits" / given.model.rpartition("/")[2], Texts(given.data, given.out)
    entrants, rows = Entrants(given.model, out, ()), []
    tokenizer, layers = entrants.model.tokenizer, entrants.model.layout.layers
    scorer = Scorer(entrants.model, spaced_sequences(texts.domains(tokenizer), tokenizer))
    embedding, wide = next(layer.name for layer in layers if layer.is_input_embedding), given.wide_embedding
    theirs = ("--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0") * wide
    for size in given.sizes:
        name = size + "-wide" * wide
        peer = entrants.folder(name, partial(entrants.llama_cpp, size, options=theirs))
        search = "--target", "gguf", "--budget", size_of(peer / CHECKPOINT), "--bits", "2,3,4,5,6,8", "--trials", 0
        search += ("--pin", f"{embedding}=8") * wide
        ours = [
            entrants.folder(f"{name}-{rounding}", partial(entrants.ours, (*search, "--rounding", rounding)))
            for rounding in given.roundings
        ]
        kl = {folder: scorer.kl(folder / CHECKPOINT) for folder in (peer, *ours)}
        for folder, own in kl.items():
            figures = (
                f"{x:.3f}" for x in (*scorer.by_domain(own).values(), np.mean(own), np.mean(own) / np.mean(kl[peer]))
            )
            rows.append((folder.name, f"{size_of(folder / CHECKPOINT):,}", *figures, gain(kl[peer], own)))
    domains = dict.fromkeys(scorer.sequences.domains)
    print(Table(("file", "bytes", *domains, "mean", "over the peer's", "gain (95%, paired)"), rows))


if __name__ == "__main__":
    main()
