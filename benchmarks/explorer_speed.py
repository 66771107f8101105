"""How long the explorer takes from a move of the slider to the new image, on an 80-block model.

The layers have Llama 3 70B's shapes and random sensitivities, so no weights are needed. Times are taken in real
JupyterLab in Chromium, from the input event to the frame after the redraw.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.checkpoint.recognise import layout_from
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.util.console import Table

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.jupyter_lab import jupyter_lab

LLAMA_70B = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
MENUS = ((4, 8, 16), (2, 3, 4, 5, 6, 8, 16))
FOLDS = 8
OPEN = """import runpy, workbench as wb
wb.explore(runpy.run_path({script!r})["random_sensitivity"](), bits={bits})"""
TIME_THE_NEXT_REDRAW = """event => {
  window.redrawn = new Promise((resolve, reject) => {
    let began;
    document.addEventListener(event, e => { began = e.timeStamp }, { capture: true, once: true });
    setTimeout(() => reject(new Error("The explorer did not redraw.")), 30000);
    new MutationObserver((_, observer) => {
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - began)));
    }).observe(document.querySelector(".wb-chart"), { childList: true });
  });
}"""


def random_sensitivity() -> wb.Sensitivity:
    layout, chance = layout_from(LLAMA_70B), np.random.default_rng(0)
    assert layout is not None
    names, count = [layer.name for layer in layout.layers], len(layout.layers)
    nothing = dict.fromkeys(names, np.zeros(0))
    statistics = Statistics(nothing, nothing, {}, dict.fromkeys(names, 8192), ("text",) * FOLDS, (1024,) * FOLDS)
    fragility = chance.lognormal(-3.5, 1.2, (count, 1)) * chance.lognormal(0, 0.1, (count, FOLDS))
    schemes = [Scheme(bits, size) for bits in MENUS[-1][:-1] for size in DEFAULT_GROUP_SIZES]
    scores = {
        s: fragility * 4.0**-s.bits * np.log(s.group_size / 2) * chance.lognormal(0, 0.03, (count, 1)) for s in schemes
    }
    provenance = {"fingerprint": "", "analysis": "random", "calibration": None}
    return wb.Sensitivity(layout, statistics, {}, provenance, "", scores, dict.fromkeys(schemes, np.zeros(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=40)
    moves = parser.parse_args().moves
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(Path(folder)) as lab:
        page = lab.page

        def timed(event, act, *arguments) -> float:
            page.evaluate(TIME_THE_NEXT_REDRAW, event)
            act(*arguments)
            milliseconds = page.evaluate("redrawn")
            page.wait_for_timeout(100)
            return milliseconds

        for number, bits in enumerate(MENUS):
            lab.open(f"{number}.ipynb", OPEN.format(script=str(Path(__file__).resolve()), bits=bits))
            output = lab.run(0)
            cells = output.locator("button.wb-cell")
            cells.first.wait_for()
            output.locator(".jp-RenderedImage").wait_for(state="attached")
            output.get_by_role("slider").focus()
            plain = [timed("keydown", page.keyboard.press, "ArrowRight") for _ in range(moves)]
            pins = [timed("click", cells.nth(40 * i).click) for i in range(10)]
            output.get_by_role("slider").focus()
            pinned = [timed("keydown", page.keyboard.press, "ArrowLeft") for _ in range(moves)]
            rows = []
            for action, times in (("move", plain), ("pin", pins), ("move, with 10 pins", pinned)):
                figures = (f"{value:.0f}" for value in np.quantile(times, [0.5, 0.95, 1]))
                rows.append((",".join(map(str, bits)), action, len(times), *figures))
            print(Table(("widths", "action", "times", "median, ms", "95th percentile", "slowest"), rows), flush=True)


if __name__ == "__main__":
    main()
