import io
import warnings
from dataclasses import replace
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import workbench as wb
from workbench.display import figures, style
from workbench.display.figures import LayerGrid
from workbench.display.plots.canvas import THEMES

NAME = r"<b>$\notacommand$</b>"  # As mathtext, it would fail to draw.


@pytest.fixture(scope="module")
def found(sens):
    return wb.search(replace(sens, layout=replace(sens.layout, name=NAME)), "5.5bpw", rounding="rtn", trials=3)


@pytest.fixture(scope="module")
def report(llama, found, tmp_path_factory):
    checkpoint = wb.quantize(llama, found.recipe, tmp_path_factory.mktemp("plots") / "checkpoint")
    measured = wb.evaluate(llama, checkpoint, sensitivity=found.sensitivity)
    return replace(measured, domains=[NAME, "code"] * 8)


@pytest.fixture(scope="module")
def arguments(llama, found, report):
    of_reports = dict.fromkeys(("kl_by_domain", "kl_difference", "predicted_vs_measured", "error_by_block"), (report,))
    return (
        dict.fromkeys(wb.plots.__all__, (found,))
        | of_reports
        | {"explanation": (found.sensitivity.explain("model.layers.0.mlp.up_proj"),)}
        | {"kl_by_position": (wb.compare(llama, {NAME: report.checkpoint}, samples=2, seq_len=32, prompts=[]),)}
        | {"recipe_difference": (wb.search(found.sensitivity, "7bpw", trials=0), found)}
    )


def axes():
    return Figure(layout="constrained").subplots()


@pytest.mark.parametrize("name", wb.plots.__all__)
@pytest.mark.parametrize(("theme", "kind"), [("light", "png"), ("dark", "svg")])
def test_a_plot_draws_on_given_axes_and_changes_no_setting(arguments, name, theme, kind):
    ax, settings = axes(), dict(matplotlib.rcParams.copy())
    assert getattr(wb.plots, name)(*arguments[name], ax=ax, theme=theme) is ax
    ax.figure.savefig(io.BytesIO(), format=kind)
    assert to_hex(ax.get_facecolor()) == THEMES[theme].background
    assert ax.has_data()
    assert ax.get_title("left") and ax.get_xlabel()
    assert dict(matplotlib.rcParams.copy()) == settings


@pytest.mark.parametrize("name", wb.plots.__all__)
def test_a_plot_refuses_what_it_cannot_draw(arguments, name):
    with pytest.raises(wb.WorkbenchError, match="cannot draw a float"):
        getattr(wb.plots, name)(*[1.5] * len(arguments[name]), ax=axes())


def test_other_refusals_name_the_remedy(sens):
    with pytest.raises(wb.WorkbenchError, match="Pass model="):
        wb.plots.bit_map("w4a16", ax=axes())
    with pytest.raises(wb.WorkbenchError, match="no domain 'verse'"):
        wb.plots.sensitivity_map(sens, domain="verse", ax=axes())
    with pytest.raises(wb.WorkbenchError, match="trials=1"):
        wb.plots.trial_history(wb.search(sens, "6bpw", trials=0), ax=axes())
    with pytest.raises(wb.WorkbenchError, match="light or dark"):
        wb.plots.sensitivity_map(sens, theme="sepia", ax=axes())


def test_the_theme_follows_a_dark_style(sens):
    with matplotlib.rc_context({"axes.facecolor": "black"}):
        ax = wb.plots.sensitivity_map(sens, ax=axes())
    assert ax.xaxis.label.get_color() == THEMES["dark"].text


def test_the_bit_map_shows_each_layers_width(found):
    layout = found.sensitivity.layout
    schemes = found.recipe.requested(layout)
    fills = wb.plots.bit_map(found, ax=axes()).collections[0].get_facecolors()
    blocks = [style.WIDTHS[schemes[layer.name].bits] for layer in layout.layers if layer.in_decoder]
    embedding, head = style.WIDTHS[16], style.WIDTHS[schemes["lm_head"].bits]
    assert list(map(to_hex, fills)) == [embedding, *blocks, head]


def test_bytes_by_role_add_up_to_the_written_files(report):
    roles = figures.bytes_by_role(figures.placed(report))
    assert sum(widths.total() for widths in roles.values()) == report.results[0].bytes


def test_the_curve_is_what_a_search_finds_at_each_size(found):
    curve = figures.best_curve(found.allocator)
    assert all(a.bytes < b.bytes and a.kl > b.kl for a, b in pairwise(curve))
    for point in curve[::5]:
        searched = wb.search(found.sensitivity, point.bytes, rounding="rtn", trials=0)
        assert point.kl == pytest.approx(searched.predicted_kl, rel=1e-3, abs=1e-7)
        assert point.low <= point.kl <= point.high


def test_a_reports_frontier_marks_its_measurements(report):
    marks = [bars.lines[0].get_xydata()[0] for bars in wb.plots.frontier(report, ax=axes()).containers]
    assert np.allclose(marks, [(row["bytes"] / 1e6, row["kl"]) for row in report.rows()[1:]])


def test_the_difference_counts_changed_layers(sens):
    for after, count in (("w4a16", 0), ("w8a16", 21)):
        with warnings.catch_warnings(action="error"):  # Writing these presets would warn of their group size.
            ax = wb.plots.recipe_difference("w4a16", after, model=sens, ax=axes())
        assert any(text.get_text().startswith(f"{count} layers changed") for text in ax.texts)


def test_folded_experts_keep_the_sum(analyses):
    sens = analyses("qwen3_moe")
    grid, scheme = LayerGrid.of_decoder(sens), sens.headline_scheme
    assert grid.roles == ["q", "k", "v", "o", "experts"]
    everything = {layer.name: scheme for layer in sens.layers if layer.in_decoder}
    assert grid.kl(sens, scheme).sum() == pytest.approx(sens.total_kl(everything))


@pytest.mark.parametrize("colours", [list(style.WIDTHS.values()), style.HEAT])
def test_scales_darken_step_by_step_so_that_hue_is_not_needed(colours):
    lightness = [np.dot(matplotlib.colors.to_rgb(colour), (0.299, 0.587, 0.114)) for colour in colours]
    assert all(a > b + 0.02 for a, b in pairwise(lightness))
