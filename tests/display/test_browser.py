import base64
from dataclasses import replace

import nbformat
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.support.jupyter_lab import CHROMIUM, PATIENCE_SECONDS, jupyter_lab

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE_SECONDS * 1000)

NAME = "owner/<img src=x> **$a_b$**"  # With an owner, since the explorer shows only a name from the Hub.
Q, K, V = (f"model.layers.2.self_attn.{name}_proj" for name in "qkv")
OPEN = "import workbench as wb\nexplorer = wb.explore('sensitivity.npz', '4.6bpw')\nexplorer"


@pytest.fixture(autouse=True)
def no_earlier_clicks(sens, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


def restart(page):
    page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")


def drag(page, track, *shares):
    """Slowly, so that the kernel answers on the way."""
    places = [(track["x"] + share * track["width"], track["y"] + track["height"] / 2) for share in shares]
    page.mouse.move(*places[0])
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(*place, steps=5)
        page.wait_for_timeout(700)
    page.mouse.up()


def wait_for_still(page, words):
    saved = "JSON.stringify(jupyterapp.shell.currentWidget.model.cells.get(0).toJSON())"
    page.wait_for_function(f"words => {saved}.includes(words)", arg=words)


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

        size, track = output.locator(".wb-figures b").first, output.get_by_role("slider").bounding_box()
        size_before = size.inner_text()
        drag(page, track, 0.1, 0.25)
        expect(size).not_to_have_text(size_before)
        megabytes = float(output.get_by_label("Budget as a number").input_value())

        cell.click()
        expect(output.locator("button.wb-pinned")).to_have_count(3)
        expect(output.locator(".wb-price")).to_contain_text("gave up")
        expect(lab.run(1)).to_contain_text("recipe.json")

        # The image is hidden behind the live widget, and follows it.
        still = output.locator(".jp-RenderedImage img")
        expect(still).to_be_hidden()
        wait_for_still(page, "3 pins")
        wait_for_still(page, "image/png")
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


def test_only_the_users_own_moves_change_the_budget(sens, tmp_path):
    first = wb.explore(sens.save(tmp_path / "sensitivity.npz"), "4.6bpw")
    with jupyter_lab(tmp_path) as lab:
        page = lab.page
        narrowing = "explorer.set_budget('14bpw'); explorer.set_menu(bits=[4, 8]); explorer.set_budget(170_001)"
        lab.open("explore.ipynb", OPEN, narrowing, "print('budget', explorer.budget, 'bytes')")
        output = lab.run(0)
        typed, undo = output.get_by_label("Budget as a number"), output.get_by_role("button", name="Undo")
        expect(typed).not_to_have_value("")
        opening = typed.input_value()

        def expect_budget(budget):
            page.wait_for_timeout(1500)  # An echo would have come by now.
            expect(lab.run(2)).to_contain_text(f"budget {budget} bytes")

        drag(page, output.get_by_role("slider").bounding_box(), 0.3, 0.4, 0.5, 0.6)
        undo.click()
        expect(undo).to_be_disabled()
        expect_budget(first.budget)

        lab.run(1)
        expect_budget(170_001)

        output.get_by_role("button", name="2", exact=True).click()
        expect(output.get_by_role("slider")).to_be_enabled()
        page.wait_for_function("low => document.querySelector('[type=range]').min < low", arg=first.size.bytes / 1.2e6)
        drag(page, output.get_by_role("slider").bounding_box(), 0.2, 0.01)
        output.get_by_role("button", name="Reset").click()
        expect(typed).to_have_value(opening)
        expect_budget(first.budget)


def test_the_state_outlasts_a_reload_and_a_restart(sens, tmp_path):
    sens.save(tmp_path / "sensitivity.npz")
    with jupyter_lab(tmp_path) as lab:
        page = lab.page
        lab.open("explore.ipynb", OPEN.replace("4.6bpw", "7bpw"))
        output = lab.run(0)
        still, pinned = output.locator(".jp-RenderedImage img, .wb-still"), output.locator("button.wb-pinned")
        output.locator(f"[data-layer='{K}']").click()
        wait_for_still(page, "3 pins")
        lab.command("docmanager:save")

        lab.open("explore.ipynb")
        expect(pinned).to_have_count(3)
        output.locator("[data-layer='model.layers.1.mlp.down_proj']").click()
        wait_for_still(page, "4 pins")
        expect(still).to_be_hidden()

        restart(page)
        expect(still).to_be_visible()
        expect(output.locator(".wb-explorer")).to_be_hidden()
        lab.command("docmanager:save")
        saved = nbformat.read(tmp_path / "explore.ipynb", as_version=4).cells[0].outputs[-1].data["text/plain"]
        assert "4 pins" in saved
        assert "'model.layers.1.mlp.down_proj'" in saved

        lab.run(0)
        expect(output).to_contain_text("with 4 pins")
        expect(pinned).to_have_count(0)
        output.get_by_role("button", name="Restore").click()
        expect(pinned).to_have_count(4)
        expect(still).to_be_hidden()


def test_clicks_outlast_the_renaming_at_a_first_save(sens, tmp_path):
    sens.save(tmp_path / "sensitivity.npz")
    with jupyter_lab(tmp_path) as lab:
        page, cell = lab.page, OPEN.replace("4.6bpw", "7bpw")
        lab.open("Untitled.ipynb", cell)
        output = lab.run(0)
        pinned, restore = output.locator("button.wb-pinned"), output.get_by_role("button", name="Restore")
        output.locator(f"[data-layer='{K}']").click()
        expect(pinned).to_have_count(3)
        expect(output.locator(".wb-explained")).to_contain_text("input channels")
        pin = output.locator(".wb-pins").get_by_role("button", name="4 bits")
        pin.press("Enter")
        expect(pin).to_have_attribute("aria-pressed", "true")
        expect(pin).to_be_focused()
        (typed := output.get_by_label("Budget as a number")).fill("0.19")
        typed.press("Enter")
        wait_for_still(page, "budget=190000")

        page.evaluate("async () => { await jupyterapp.shell.currentWidget.context.rename('named.ipynb') }")
        lab.command("docmanager:save")
        restart(page)
        lab.run(0)
        restore.click()
        expect(pinned).to_have_count(3)
        wait_for_still(page, "budget=190000")

        lab.open("Untitled.ipynb", cell)
        lab.run(0)
        expect(restore).to_be_visible()
        expect(pinned).to_have_count(0)


def test_run_all_gives_the_same_after_clicks(sens, tmp_path):
    sens.save(tmp_path / "sensitivity.npz")
    steps = f"explorer.pin({Q!r}, 8); explorer.set_budget(explorer.budget + 1000); explorer.unpin({Q!r})"
    shown = "print(explorer.budget, explorer.pins, explorer.recipe.identity)"
    with jupyter_lab(tmp_path) as lab:
        lab.open("explore.ipynb", OPEN.replace("4.6bpw", "7bpw"), steps, shown)
        output, *_, printed = (lab.run(number) for number in range(3))
        expect(printed).to_contain_text("{}")
        first = printed.inner_text()
        output.locator("[data-layer='model.layers.1.mlp.down_proj']").click()
        wait_for_still(lab.page, "1 pin")
        expect(lab.run(2)).to_contain_text("down_proj")
        lab.command("notebook:run-all-cells")
        expect(printed).to_have_text(first)
        expect(output.get_by_role("button", name="Restore")).to_be_visible()
