import copy
import json
import queue
import re
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import workbench as wb
from tests.support import tiny
from workbench.display.explorer import solution
from workbench.display.explorer.state import reworded
from workbench.display.style import with_error
from workbench.errors import Wording
from workbench.targets import TARGETS

BUDGET = "5.5bpw"
Q, K, V = (f"model.layers.2.self_attn.{name}_proj" for name in "qkv")
DOWN = "model.layers.2.mlp.down_proj"


@pytest.fixture
def explorer(sens):
    return wb.explore(sens, BUDGET, rounding="rtn")


@pytest.fixture
def view(explorer, tmp_path):
    explorer._view.actions.folder.value = str(tmp_path)
    return explorer._view


def widths(explorer):
    return {name: scheme.bits for name, scheme in explorer.recipe.requested(explorer.sensitivity.layout).items()}


def click(view, layer, kind="cell", **more):
    view.board._handle_custom_msg({"kind": kind, "layer": layer, **more}, [])


def press(view, button):
    button.click()
    if view.actions.job:
        view.actions.job.join()


def toggle(box, name):
    button = next(button for button in box.children if button.description == name)
    button.value = not button.value


# Python methods


def test_a_budget_gives_the_recipe_of_a_search_without_trials(explorer, sens):
    for budget in ("4.6bpw", "7bpw", "70%"):
        explorer.set_budget(budget)
        found = wb.search(sens, budget, rounding="rtn", trials=0)
        assert explorer.recipe.layer_map == found.recipe.layer_map
        assert explorer.size == found.size
        assert explorer.size.bytes <= explorer.budget


def test_a_pin_takes_its_partners_and_others_pay(explorer, sens):
    before, kl = widths(explorer), explorer.predicted_kl
    explorer.pin(K, 16)
    after, price = widths(explorer), explorer.price
    assert explorer.pins == {Q: 16, K: 16, V: 16}
    assert [after[name] for name in (Q, K, V)] == [16, 16, 16]
    assert explorer.size.bytes <= explorer.budget
    assert price.kl == pytest.approx(explorer.predicted_kl - kl) == pytest.approx(sum(m.kl for m in price.moves))
    assert price.kl > 0
    assert any(move.bytes < 0 and not move.pinned for move in price.moves)
    assert any(after[name] < before[name] for name in before)
    again = wb.search(sens, explorer.budget, rounding="rtn", trials=0, pins=explorer.pins)
    assert again.recipe.layer_map == explorer.recipe.layer_map


def test_undo_reset_and_unpin(explorer):
    first = explorer.recipe
    explorer.pin(DOWN, 8)
    pinned = explorer.recipe
    explorer.set_budget("7bpw")
    explorer.undo()
    assert explorer.recipe == pinned
    explorer.reset()
    assert explorer.recipe == first
    explorer.undo()
    assert explorer.recipe == pinned
    explorer.unpin(DOWN)
    assert (explorer.pins, explorer.recipe.layer_map) == ({}, first.layer_map)


@pytest.mark.parametrize(
    ("method", "arguments", "words"),
    [
        ("set_budget", ["1bpw"], "below the smallest size"),
        ("set_budget", ["lots"], "Cannot read the budget"),
        ("pin", ["model.layers.*.mlp.*", 16], "Raise the budget first"),
        ("pin", [DOWN, 7], "Cannot pin"),
        ("pin", [DOWN.replace("down", "dwon"), 8], DOWN),
        ("unpin", [DOWN], "is not pinned"),
        ("set_menu", [[8, 16]], "Raise the budget first"),
        ("set_menu", [None, "onnx"], "Unknown target"),
        ("refine", [0], "Give 1 or more"),
    ],
)
def test_a_refusal_is_shown_and_changes_nothing(explorer, view, method, arguments, words):
    recipe = explorer.recipe
    with pytest.raises(wb.WorkbenchError, match=words):
        getattr(explorer, method)(*arguments)
    assert explorer.recipe is recipe
    assert words in (view.board.scene["message"] or {"text": view.actions.status.value})["text"]


def test_why_sets_gain_a_byte_against_the_cut_off(explorer):
    why = explorer.why(DOWN)
    chosen = next(option for option in why.options if option.scheme == why.scheme)
    assert why.scheme.bits == widths(explorer)[DOWN]
    for option in (option for option in why.options if option.bytes != chosen.bytes):
        assert option.gain == pytest.approx((chosen.kl - option.kl) / (option.bytes - chosen.bytes) * 1e6)
    assert why.cut_off > 0
    assert "cut-off" in why.reason
    with pytest.raises(wb.WorkbenchError, match="matches 3 modules"):
        explorer.why("down_proj")


def test_it_opens_on_a_search_with_that_very_recipe(sens):
    found = wb.search(sens, BUDGET, (3, 4, 8), rounding="rtn", trials=2, pins={DOWN: 8})
    explorer = wb.explore(found)
    assert explorer.recipe.layer_map == found.recipe.layer_map
    assert (explorer.measured_kl, explorer.study, explorer.pins) == (found.measured_kl, found.study, {DOWN: 8})
    explorer.set_budget("6bpw")
    assert explorer.measured_kl is None


def test_a_saved_file_opens_without_the_model_or_torch(sens, tmp_path):
    path = replace(sens, location=str(tmp_path / "gone")).save(tmp_path / "sensitivity.npz")
    script = "import sys, workbench as wb; wb.explore(sys.argv[1]).widget; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    view = wb.explore(path, BUDGET)._view
    toggle(view.widths, "5")
    assert 5 in view._explorer.recipe.provenance["bits"]
    assert "estimated" in view.board.scene["message"]["text"]
    press(view, view.actions.measure)
    assert "no longer at" in view.actions.status.value
    assert not view.actions.measure.disabled


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_can_be_picked_and_exported(explorer, view, tmp_path, target):
    explorer.set_budget("8bpw")
    view.target.value = target
    assert explorer.recipe.target == target
    press(view, view.actions.export)
    (path,) = (path for path in tmp_path.iterdir() if "imatrix" not in path.name)
    assert (
        wb.Recipe.load(path).fitted(explorer.sensitivity.layout).assignment
        == explorer.recipe.fitted(explorer.sensitivity.layout).assignment
    )
    view.target.value = "autoround"
    assert explorer.recipe.target == "autoround"


def test_a_visit_to_another_target_keeps_what_still_applies(sens):
    explorer = wb.explore(sens, "8bpw", target="modelopt", act_bits=4, rounding="weighted", pins={DOWN: 4})
    assert explorer.recipe.requested(sens.layout)[DOWN].act_bits == 4
    explorer.set_menu(target="gguf")
    assert (explorer.recipe.rounding, explorer._view.actions.quantize.disabled) == ("weighted", False)
    explorer.set_menu(target="autoround")
    assert (explorer.recipe.rounding, explorer.pins) == ("weighted", {DOWN: 4})


def test_a_data_free_analysis_is_called_an_estimate(llama):
    explorer = wb.explore(wb.analyze(llama, data_free=True), BUDGET)
    explorer.pin(DOWN, 3)
    shown = [explorer.sensitivity, explorer.recipe, explorer.price, explorer.why(DOWN)]
    texts = [result._repr_html_().partition("Provenance")[0] for result in shown]
    for text in (*texts, explorer._view.header.value, json.dumps(explorer._view.board.catalogue, allow_nan=False)):
        assert "estimated KL" in text
        assert "predicted KL" not in text
    for action in (explorer.measure, explorer.refine):
        with pytest.raises(wb.WorkbenchError, match="no text to measure on"):
            action()


# The controls


def drag(view, *values, gesture="one"):
    for value in values:
        view.budget._handle_custom_msg({"value": value, "gesture": gesture, "move": str(value)}, [])


def test_a_drag_of_the_slider_is_one_step_to_undo(explorer, view):
    first, start = explorer.recipe, view.budget.shown["value"]
    drag(view, start + 0.005, start + 0.01, start + 0.015)
    assert explorer.budget == round((start + 0.015) * 1e6)
    dragged = explorer.recipe
    assert dragged.layer_map != first.layer_map
    drag(view, view.budget.shown["low"], gesture="two")
    assert explorer.budget == explorer.size.bytes < first.provenance["bytes"]
    press(view, view.undo)
    assert explorer.recipe == dragged
    press(view, view.undo)
    assert explorer.recipe == first
    assert view.undo.disabled


def test_a_refused_move_is_answered_so_that_the_slider_returns(explorer, view):
    drag(view, 0.001)
    assert (view.budget.shown["answered"], view.budget.shown["value"]) == ("0.001", explorer.budget / 1e6)


def test_the_asked_budget_outlasts_a_menu_that_cannot_spend_it(explorer, view):
    explorer.set_budget("9bpw")
    before = explorer.recipe
    for name in ("8", "16"):
        toggle(view.widths, name)
    assert explorer.size.bpw < 5
    assert "use at most" in view.board.scene["notes"][-1] + view.board.scene["notes"][0]
    for name in ("8", "16"):
        toggle(view.widths, name)
    assert (explorer.budget, explorer.recipe.layer_map) == (before.provenance["budget_bytes"], before.layer_map)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda explorer: explorer.set_budget("1bpw"), r"smallest size, which .* is [\d.]+ kB"),
        (lambda explorer: explorer.set_menu(bits=[16]), "one width below 16"),
        (lambda explorer: explorer.set_menu(bits=[7]), "Change Widths"),
        (lambda explorer: explorer.set_menu(group_sizes=[]), "need a group size"),
        (lambda explorer: explorer.set_menu(bits=[8]), r"a budget of [\d.]+ kB,"),
        (lambda explorer: (explorer.pin(DOWN, 3), explorer.set_menu(target="modelopt")), "Release it first"),
    ],
)
def test_refusals_are_in_the_explorers_own_terms(explorer, change, words):
    with pytest.raises(wb.WorkbenchError, match=words) as refusal:
        change(explorer)
    assert not re.search(r"--\w|\d,\d{3}", str(refusal.value))


def test_the_budget_that_a_refusal_names_is_enough(explorer):
    with pytest.raises(wb.WorkbenchError) as refusal:
        explorer.set_menu(bits=[8])
    explorer.set_budget(re.search(r"[\d.]+ kB", str(refusal.value))[0])
    explorer.set_menu(bits=[8])
    assert explorer.size.bytes <= explorer.budget


def test_a_pin_that_the_new_target_does_not_search_is_released_aloud(sens):
    explorer = wb.explore(sens, "90%", target="mlx", rounding="rtn", pins={"model.embed_tokens": 8, DOWN: 8})
    with pytest.warns(wb.WorkbenchWarning, match="pin on model.embed_tokens is released"):
        explorer.set_menu(target="autoround")
    assert explorer.pins == {DOWN: 8}


def test_refining_shows_what_changed_and_keeps_prediction_and_measurement_apart(sens):
    explorer = wb.explore(sens, BUDGET, (3, 4, 8), rounding="gptq")
    before, view = explorer.recipe.requested(sens.layout), explorer._view
    explorer.refine(1)
    after, decisions = explorer.recipe.requested(sens.layout), explorer.solution.space.decisions
    changed = [before[d.layers[0].name] != after[d.layers[0].name] for d in decisions]
    assert view.board.scene["changed"] == changed
    assert f"the {sum(changed)} module" in view.actions.status.value
    facts = explorer.recipe.provenance
    assert explorer.predicted_kl == pytest.approx(facts["predicted_kl"], rel=1e-3)
    assert explorer.predicted_kl != pytest.approx(explorer.measured_kl, rel=1e-3)


# Keeping the state


@pytest.fixture
def adjusted(explorer, view):
    explorer.set_menu(bits=[3, 4, 8], target="compressed-tensors", rounding="weighted")
    explorer.set_budget("6bpw")
    click(view, DOWN, "pin", bits=8)
    return explorer


def state(explorer):
    recipe = explorer.recipe
    return recipe.layer_map, recipe.target, recipe.rounding, recipe.provenance["bits"], explorer.budget, explorer.pins


def test_the_line_of_python_gives_the_same_state(adjusted, sens, view):
    assert state(eval(view.board.scene["code"], {"wb": wb, "sens": sens})) == state(adjusted)
    assert wb.search(sens, **adjusted.options, trials=0).recipe.layer_map == adjusted.recipe.layer_map


def test_it_reopens_from_its_recipe_its_checkpoint_and_its_folder(adjusted, view, tmp_path, monkeypatch):
    press(view, view.actions.save)
    press(view, view.actions.quantize)
    elsewhere = adjusted.save(tmp_path / "a" / "b" / "c" / "mine.json")
    assert state(wb.explore(elsewhere)) == state(wb.explore(adjusted.recipe)) == state(adjusted)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(wb.WorkbenchError, match="Put its sensitivity"):
        wb.explore(elsewhere)
    for place in (tmp_path, tmp_path / "recipe.json", tmp_path / "checkpoint"):
        assert state(wb.explore(place)) == state(adjusted)


def screen(explorer):
    return explorer.recipe, explorer.budget, explorer.pins, explorer.predicted_kl, explorer.measured_kl


@pytest.fixture
def unclicked(sens, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return sens


def is_offered(explorer):
    return explorer._view._offering.layout.display is None


def test_a_cell_gives_what_its_code_says_and_offers_the_last_clicks(unclicked, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", "Untitled.ipynb")
    by_code = wb.explore(unclicked, BUDGET, rounding="rtn")
    by_code.pin(DOWN, 8)
    explorer = wb.explore(unclicked, BUDGET, rounding="rtn")
    assert (explorer.pins, is_offered(explorer)) == ({}, False)

    click(explorer._view, DOWN)
    clicked = screen(explorer)
    explorer.set_budget("7bpw")  # This runs again with the notebook, so it is no part of the clicks.
    monkeypatch.setenv("JPY_SESSION_NAME", "named.ipynb")
    for again in (wb.explore(unclicked, BUDGET, rounding="rtn"), wb.explore(unclicked, "6bpw", target="mlx")):
        opening = screen(again)
        assert (again.pins, is_offered(again)) == ({}, True)
        assert "with 1 pin" in again._view.offer.value
        again._view.restore.click()
        assert (screen(again), is_offered(again)) == (clicked, False)
        again.reset()
        assert screen(again) == opening
    assert screen(wb.explore(unclicked, resume=True)) == clicked
    assert not is_offered(wb.explore(unclicked.with_metric("weight-error")))


def test_after_refining_every_kept_form_of_the_state_equals_the_screen(unclicked, tmp_path, monkeypatch):
    explorer = wb.explore(unclicked, BUDGET, (3, 4, 8))
    view = explorer._view
    view.actions.folder.value, view.actions.trials.value = str(tmp_path / "kept"), 2
    press(view, view.actions.save)

    def check():
        assert screen(wb.explore(unclicked, resume=True)) == screen(explorer)
        assert wb.explore(unclicked, resume=True).code == explorer.code
        assert screen(wb.explore(explorer.save(tmp_path / "mine.json"))) == screen(explorer)
        written = eval(explorer.code, {"wb": wb, "sens": unclicked})
        assert (state(written), written.predicted_kl) == (state(explorer), pytest.approx(explorer.predicted_kl))

    for _ in range(2):
        press(view, view.actions.refine)
    assert explorer.recipe.provenance["trials"] == 4
    check()
    click(view, DOWN, "pin", bits=8)
    assert explorer.predicted_kl != pytest.approx(wb.explore(unclicked, **explorer.options).predicted_kl, rel=0.01)
    check()
    press(view, view.actions.save)
    press(view, view.actions.replace)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "another machine"))
    assert screen(wb.explore(tmp_path / "kept")) == screen(explorer)


def test_a_reopened_state_takes_another_targets_own_widths(sens, tmp_path):
    explorer = wb.explore(sens, "7bpw")
    again = wb.explore(explorer.save(tmp_path / "recipe.json"))
    assert again.options == explorer.options
    for own in (explorer, again):
        own.set_menu(target="mlx")
    assert again.recipe == explorer.recipe
    assert 3 in again.recipe.provenance["bits"]


def test_naming_another_folder_withdraws_the_question(view, tmp_path):
    (tmp_path / "recipe.json").write_text("mine")
    press(view, view.actions.save)
    view.actions.folder.value = str(tmp_path / "new")
    press(view, view.actions.replace)
    assert (tmp_path / "recipe.json").read_text() == "mine"


def test_the_saved_output_follows_a_change_at_once(explorer, view):
    view._still.display()
    assert "image/png" in view.board.still["data"]
    explorer.pin(DOWN, 8)
    shown = view.board.still["data"]
    assert (set(shown), "1 pin" in shown["text/plain"]) == ({"text/html", "text/plain"}, True)
    view._still._timer.join()
    assert set(view.board.still["data"]) == {"image/png", "text/plain"}


def test_the_chosen_cell_is_explained_in_a_message_and_never_in_the_widgets_state(explorer, view, sens, monkeypatch):
    sent = queue.Queue()
    monkeypatch.setattr(view.board, "send", sent.put)
    click(view, DOWN, "explain")
    click(view, view.board.scene["why"]["explained"], "details")
    message, expected = sent.get(timeout=120), sens.explain(DOWN)
    assert (message["layer"], message["summary"]) == (DOWN, expected.summary)
    assert expected.tokens["context"][0] in json.dumps(message, ensure_ascii=False)
    assert "⟦" not in json.dumps(view.board.get_state(), ensure_ascii=False, default=str)


def test_controls_follow_python_and_return_after_a_refusal(explorer, view):
    explorer.set_budget("6bpw")
    assert view.bpw.value == 6
    view.bpw.value = 2
    assert (view.bpw.value, view.board.scene["message"]["kind"]) == (6, "error")
    toggle(view.widths, "4")
    assert [button.description for button in view.widths.children if button.value] == ["4", "8", "16"]
    toggle(view.groups, "32")
    assert explorer.recipe.provenance["group_sizes"] == [64, 128]


def test_a_click_pins_and_a_second_releases(explorer, view):
    before = widths(explorer)
    assert before[DOWN] == 4
    click(view, DOWN)
    assert explorer.pins == {DOWN: 8}
    assert view.board.scene["price"]["rows"][0][0] == f"{DOWN} (pinned)"
    click(view, DOWN)
    click(view, Q, "explain")
    assert widths(explorer) == before
    assert view.board.scene["why"]["layer"] == Q


def test_a_pin_off_the_menu_reaches_the_board(sens):
    explorer = wb.explore(sens, "6bpw", head=False)
    view = explorer._view
    explorer.pin(DOWN, 3)
    explorer.set_budget("7bpw")
    explorer.pin("lm_head", 8)
    cells = {cell["layer"]: cell["decision"] for cell in view.board.catalogue["cells"]}
    schemes = [view.board.catalogue["schemes"][scheme] for scheme in view.board.scene["chosen"]]
    assert [schemes[cells[name]]["bits"] for name in (DOWN, "lm_head")] == [3, 8]
    explorer.unpin()
    assert "lm_head" not in [cell["layer"] for cell in view.board.catalogue["cells"]]


def test_a_cells_hover_has_the_analysis_own_figures(view, sens):
    catalogue = json.loads(json.dumps(view.board.catalogue, allow_nan=False))
    cell = next(cell for cell in catalogue["cells"] if cell["layer"] == K)
    assert cell["shape"] == "32 × 64, fused with q, v"  # noqa: RUF001
    rows = {catalogue["schemes"][scheme]["label"]: rest for scheme, *rest in cell["options"]}
    assert rows["16-bit"][1] == "0"
    expected = sens.to_frame().set_index(["layer", "scheme"]).loc[K, "4-bit g64"]
    assert rows["4-bit g64"][1] == with_error(expected.kl, expected.kl_se)


def test_experts_fold_into_one_cell_that_opens(analyses):
    explorer = wb.explore(analyses("qwen3_moe"), "7bpw")
    view = explorer._view
    folded = [cell for cell in view.board.catalogue["cells"] if cell["experts"]]
    assert [cell["experts"] for cell in folded] == [4, 4]
    click(view, folded[1]["layer"])
    assert (len(view.board.scene["why"]["experts"]["cells"]), explorer.pins) == (12, {})
    click(view, folded[1]["layer"], "pin", bits=8)
    assert explorer.pins == {"model.layers.1.mlp.experts": 8}


def test_buttons_save_measure_and_write(explorer, view, tmp_path):
    explorer.pin(DOWN, 8)
    for button in (view.actions.measure, view.actions.save, view.actions.quantize):
        press(view, button)
        assert "wb-error" not in view.actions.status.value
    assert wb.Recipe.load(tmp_path / "recipe.json") == explorer.recipe
    assert tiny.written_bytes(tmp_path / "checkpoint") == explorer.size.bytes
    searched = wb.search(explorer.sensitivity, explorer.budget, rounding="rtn", trials=1, pins=explorer.pins)
    assert explorer.measured_kl == pytest.approx(searched.measured_kl, rel=1e-3)


def test_a_button_never_replaces_anothers_file(view, tmp_path):
    (tmp_path / "recipe.json").write_text("mine")
    press(view, view.actions.save)
    assert "already exists" in view.actions.status.value
    assert (tmp_path / "recipe.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("button", "file"),
    [("save", "recipe.json"), ("export", "autoround-config.json"), ("quantize", "checkpoint/config.json")],
)
def test_a_button_asks_before_it_replaces_even_its_own_file(explorer, view, tmp_path, button, file):
    actions, path = view.actions, tmp_path / file
    press(view, getattr(actions, button))
    first = path.read_text()
    explorer.set_budget("8bpw")
    for answer in (lambda: press(view, actions.keep), lambda: explorer.set_budget("7.5bpw")):
        press(view, getattr(actions, button))
        assert actions.replace.layout.display is None
        answer()
        press(view, actions.replace)  # The question has been withdrawn.
        assert (path.read_text(), actions.replace.layout.display) == (first, "none")
    press(view, getattr(actions, button))
    press(view, actions.replace)
    assert path.read_text() != first


def test_stop_keeps_finished_trials_and_refine_adds_to_them(explorer, view):
    seen = []

    def stop_at_the_second(change):
        seen.append(change.new)
        if "Trial 2 of 50" in change.new:
            view.actions.stop.click()

    view.actions.status.observe(stop_at_the_second, "value")
    view.actions.trials.value = 50
    press(view, view.actions.refine)
    assert any("Trial 1 of 50" in status for status in seen)
    assert len(explorer.study.trials) == explorer.recipe.provenance["trials"] == 2
    assert explorer.measured_kl > 0
    explorer.refine(1)
    assert len(explorer.study.trials) == 3


def test_a_change_during_long_work_is_refused_and_a_crash_is_shown(explorer, view, monkeypatch):
    started, release = threading.Event(), threading.Event()

    def measure(_, plan, tell):
        tell("Measuring", None)
        started.set()
        release.wait()
        raise MemoryError("out of memory")

    monkeypatch.setattr(solution.Worker, "measure", measure)
    view.actions.measure.click()
    started.wait()
    assert view.budget.shown["disabled"]
    with pytest.raises(wb.WorkbenchError, match="still working"):
        explorer.pin(DOWN, 8)
    release.set()
    view.actions.job.join()
    assert "out of memory" in view.actions.status.value
    assert not view.budget.shown["disabled"]


def test_flags_are_reworded_as_the_controls_that_they_stand_for():
    said = "{layer} --bits: 0.01 with " + Wording("{target:mlx} {bits:all} {embedding}, or {head}")
    assert said == copy.deepcopy(said) == "{layer} --bits: 0.01 with --target mlx --bits all --embedding, or --head"
    assert reworded(said) == "{layer} --bits: 0.01 with Target mlx, Widths all, “Embedding and head”, or head="


def test_a_notebook_is_told_of_arguments_and_not_of_flags_or_our_frames(sens, monkeypatch):
    with pytest.warns(wb.WorkbenchWarning) as notes:
        wb.search(sens, "200%", trials=0)
    assert notes[0].filename == __file__
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    said = (
        "Pass --text, --rounding gptq or --trials 0 (trials=0), drop --no-fuse, or run `workbench analyze --data-free`."
    )
    assert str(wb.WorkbenchError(said)) == (
        "Pass text=, rounding='gptq' or trials=0, drop fuse=False, or run `workbench analyze --data-free`."
    )
    with pytest.raises(wb.WorkbenchError, match=r"shapes\. Pass model=\.$"):
        wb.Recipe.load("w4a16").size()
