import base64
from dataclasses import replace

import nbformat
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.jupyter_lab import CHROMIUM, PATIENCE_SECONDS, jupyter_lab

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE_SECONDS * 1000)

NAME = "<img src=x> **$a_b$**"
Q, K, V = (f"model.layers.2.self_attn.{name}_proj" for name in "qkv")
OPEN = "import workbench as wb\nexplorer = wb.explore('sensitivity.npz', '4.6bpw')\nexplorer"


def test_the_slider_and_a_click_reach_the_python_recipe(sens, tmp_path):
    assert CHROMIUM, "This test needs Chromium or Chrome on the PATH."
    named = replace(sens, layout=replace(sens.layout, name=NAME), location=str(tmp_path / "gone"))
    first = wb.explore(named.save(tmp_path / "sensitivity.npz"), "4.6bpw")
    with jupyter_lab(tmp_path) as lab:
        page, errors, requests = lab.page, [], []
        lab.open("explore.ipynb", OPEN, "explorer.recipe.save('recipe.json')")
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        output = lab.run(0)
        expect(output.locator(".wb-title")).to_have_text(NAME)
        cell = output.locator(f"[data-layer='{K}']")
        cell.hover()
        expect(output.get_by_role("tooltip")).to_contain_text("fused with q, v")

        output.get_by_label("A click").select_option("pins at 16 bits")
        cell.click()
        expect(output.locator(".wb-error")).to_contain_text("Raise the budget first")
        expect(output.get_by_role("button", name="Undo")).to_be_disabled()  # Nothing has changed yet.

        size, track = output.locator(".wb-figures b").first, output.locator(".noUi-base").bounding_box()
        size_before = size.inner_text()
        output.locator(".noUi-handle").hover()
        page.mouse.down()
        page.mouse.move(track["x"] + track["width"] / 4, track["y"])
        page.mouse.up()
        expect(size).not_to_have_text(size_before)
        megabytes = float(output.locator(".widget-readout").inner_text())

        cell.click()
        expect(output.locator("button.wb-pinned")).to_have_count(3)
        expect(output.locator(".wb-price")).to_contain_text("gave up")
        expect(lab.run(1)).to_contain_text("recipe.json")

        # The picture is hidden behind the live widget, and follows it.
        still = output.locator(".jp-RenderedImage img")
        expect(still).to_be_hidden()
        page.wait_for_function("JSON.stringify(jupyterapp.shell.currentWidget.model.toJSON()).includes('3 pins')")
        lab.command("docmanager:save")

    recipe = wb.Recipe.load(tmp_path / "recipe.json")
    assert recipe.provenance["budget_bytes"] == round(megabytes * 1e6) >= recipe.provenance["bytes"] > first.budget
    assert {
        name for name, scheme in recipe.requested(sens.layout).items() if ".layers." in name and scheme.bits == 16
    } == {Q, K, V}
    saved = nbformat.read(tmp_path / "explore.ipynb", as_version=4).cells[0].outputs[-1].data
    assert base64.b64decode(saved["image/png"]).startswith(b"\x89PNG")
    assert "3 pins" in saved["text/plain"]
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "blob:", "data:")) for url in requests)
