"""One `compare` of our files and three peers', with each KL beside that of the format's own decoder on the same tokens.

Ours are from family.py, which is run first if need be. Exits with 1 if two figures differ by more than 2%.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from entrants import CHECKPOINT, MLX_PYTHON, Entrants
from family import family
from shared import Measured, kept, kept_figures, last_json, measure, parser
from texts import CHAT, MATHS, WIKI_TEST, Texts

import workbench as wb
from workbench.evaluation import compare
from workbench.util.console import Table

OURS = ("autoround-4.5bpw", "mlx-4.5bpw", "gguf-5.5bpw")
_AUTO_ROUND = """import sys, auto_round
rounding = auto_round.AutoRound(sys.argv[1], scheme="W4A16", group_size=64, iters=0, disable_opt_rtn=True)
rounding.quantize_and_save(sys.argv[2], format="auto_round")"""


def auto_round(model: str, folder: Path) -> list[Measured]:
    done = measure(sys.executable, "-c", _AUTO_ROUND, model, folder / "written")
    next((folder / "written").rglob("config.json")).parent.rename(folder / CHECKPOINT)
    return [done]


def own_kl(model: str, checkpoint: Path, form: str, folder: Path, tokens: Path) -> float:
    if form == "mlx":
        command = (MLX_PYTHON, "-m", "mlx_lm", "convert", "--hf-path", checkpoint, "--dequantize", "--dtype", "float32")
        checkpoint = kept(folder / "dequantized", partial(measure, *command, "--mlx-path"))
    script = Path(__file__).with_name("peer_kl.py")
    return last_json(measure(sys.executable, script, model, checkpoint, tokens).output)["kl"]


def main() -> None:
    given = parser(__doc__).parse_args()
    out, texts, members = given.out / "comparison", Texts(given.data, given.out), family(given.model, given.out)[0]
    peers = Entrants(given.model, out)
    kept(peers.analysis, partial(shutil.copy, members.folder / "sensitivity.npz"))  # For the imatrix's text.
    kept_figures(out / "analysis.json", lambda: Measured(0, 0, ""))
    writers = {
        "auto-round rtn": partial(auto_round, given.model),
        "mlx_lm.convert": partial(peers.mlx_lm, ()),
        "Q4_K_M": partial(peers.llama_cpp, "Q4_K_M"),
    }
    files = {f"ours {name}": members.reports[name].checkpoint for name in OURS}
    files |= {name: peers.folder(name, write) / CHECKPOINT for name, write in writers.items()}

    def fresh_sequences(*arguments: object, fresh=compare.fresh_sequences) -> tuple:
        (out / "tokens.json").write_text(json.dumps((found := fresh(*arguments))[0].tokens.tolist()))
        return found

    domains = {"wiki": texts.file(WIKI_TEST), "chat": texts.file(CHAT), "maths": texts.file(MATHS)}
    with mock.patch.object(compare, "fresh_sequences", fresh_sequences):
        found = wb.Comparison.load(
            kept(out / "comparison.json", lambda to: wb.compare(given.model, files, domains, samples=12).save(to))
        )
    found.save(out / "comparison.html")
    rows = []
    for row in found.rows():
        name, folder = row["name"], out / "checks" / row["name"]
        find = partial(own_kl, given.model, files[name], row["format"], folder, out / "tokens.json")
        rows.append((name, row["kl"], theirs := kept_figures(folder / "kl.json", find), row["kl"] / theirs - 1))
    cells = [(name, f"{ours:.5f}", f"{theirs:.5f}", f"{gap:+.2%}") for name, ours, theirs, gap in rows]
    print(found, Table(("", "our KL", "by its own decoder", "difference"), cells), sep="\n\n")
    sys.exit(int(bool(found.refused) or any(abs(gap) > 0.02 for *_, gap in rows)))


if __name__ == "__main__":
    main()
