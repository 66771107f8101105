"""gptq on short and narrow text: a GGUF file at the size of Q4_K_M, beside that and beside `weighted`.

Finished steps are kept under --out. Run `make llama-cpp` first.
"""

import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
from entrants import CHECKPOINT, Entrants
from scoring import Scorer, gain, size_of
from shared import kept, parser
from texts import WIKI_VALID, Texts, spaced_sequences

from workbench.util.console import Table

_MODULES = ("inspect", "typing", "pathlib", "tarfile", "zipfile", "calendar")  # None of those that are evaluated on.


def _write_code(path: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    files = (file for name in _MODULES for file in (*library.glob(f"{name}.py"), *sorted(library.glob(f"{name}/*.py"))))
    path.write_text("".join(file.read_text("utf-8") for file in files), "utf-8")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=16)
    given = options.parse_args()
    out, texts = given.out / "short-text" / given.model.rpartition("/")[2], Texts(given.data, given.out)
    text = "--text", f"wiki={texts.file(WIKI_VALID)}", "--text", kept(out / "code.txt", _write_code)
    entrants = Entrants(given.model, out, (*text, "--samples", given.samples))
    peer = entrants.folder("Q4_K_M", partial(entrants.llama_cpp, "Q4_K_M"))
    search = "--target", "gguf", "--budget", size_of(peer / CHECKPOINT), "--trials", 0
    ours = entrants.folder("gptq", partial(entrants.ours, search))
    replay = "quantize", given.model, "--recipe", ours / "recipe.json", "--sensitivity", entrants.analysis
    plain = entrants.folder(
        "weighted", lambda folder: [entrants.workbench(*replay, "--rounding", "weighted", "--out", folder / CHECKPOINT)]
    )
    tokenizer = entrants.model.tokenizer
    scorer = Scorer(entrants.model, spaced_sequences(texts.domains(tokenizer), tokenizer))
    kl = {folder: scorer.kl(folder / CHECKPOINT) for folder in (peer, plain, ours)}
    rows = [
        (
            *(folder.name, f"{size_of(folder / CHECKPOINT):,}"),
            *(f"{value:.4f}" for value in (*scorer.by_domain(own).values(), np.mean(own))),
            "" if folder == ours else gain(own, kl[ours]),
        )
        for folder, own in kl.items()
    ]
    print(Table(("file", "bytes", *scorer.by_domain(kl[ours]), "mean", "minus gptq (95%, paired)"), rows))


if __name__ == "__main__":
    main()
