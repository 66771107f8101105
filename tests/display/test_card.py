import re
import shlex
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import workbench as wb
from tests.support import tiny
from workbench.cli.app import app
from workbench.display.card import body, markdown
from workbench.targets import TARGETS

SOURCE_CARD = "---\nlicense: apache-2.0\nlanguage: [en]\nlibrary_name: other\n---\n\n# The source\n"


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    """A folder with a model that has a card, and a run on it."""
    folder = tmp_path_factory.mktemp("card")
    (shutil.copytree(llama, folder / "model") / "README.md").write_text(SOURCE_CARD)
    (folder / "words.txt").write_text(tiny.TEXT)
    options = {"samples": 8, "seq_len": 32, "rounding": "weighted", "trials": 2, "pins": {"*.1.mlp.down_proj": 8}}
    wb.run(folder / "model", "6bpw", out=folder / "run", text=folder / "words.txt", **options)
    return folder


@pytest.fixture
def report(finished, tmp_path):
    return wb.Report.load(shutil.copytree(finished / "run", tmp_path / "run") / "report.json")


@pytest.fixture
def no_images(monkeypatch):
    """Drawing is most of the time that a card takes."""
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")


def test_run_writes_a_card_with_its_images_and_figures(report):
    text = (report.checkpoint / "README.md").read_text()
    images = re.findall(r"!\[.*\]\((.*)\)", text)
    assert len(images) == 3
    assert all((report.checkpoint / image).read_bytes().startswith(b"\x89PNG") for image in images)
    for row in report.rows():
        assert re.search(rf"\| \**{row['name']}\** \|.*{row['top1']:.1%}.*{row['perplexity']:.2f}", text)
    assert "8 sequences of 32 tokens of a private file" in text
    assert (report.checkpoint / "README.source.md").read_text() == SOURCE_CARD


def test_the_metadata_is_the_hubs(report, no_images):
    assert "names no base_model" in wb.model_card(report).notes[0]
    card = wb.model_card(report.checkpoint.parent, base_model="owner/source", repo_id="me/mixed")
    data = ModelCard.load(card.path).data
    assert (data.base_model, data.base_model_relation) == ("owner/source", "quantized")
    assert (data.license, data.language, data.library_name) == ("apache-2.0", ["en"], "transformers")
    assert 'from_pretrained("me/mixed"' in card.text
    assert wb.model_card(report).metadata["base_model"] == "owner/source"


GATED = """---
license: other
tags: [safetensors, onnx, medical, not-for-all-audiences, fp8]
language: [en, no]
extra_gated_prompt: "Agree: <b>first</b>"
extra_gated_fields:
  Company: text
  Use: {type: select, options: [Research, {label: Other, value: other}]}
extra_gated_eu_disallowed: true
---
"""


def test_gating_fields_and_content_tags_are_kept(report, no_images):
    (report.checkpoint / "README.source.md").write_text(GATED)
    card, source = wb.model_card(report), ModelCard(GATED).data.to_dict()
    data = ModelCard.load(card.path).data.to_dict()
    assert [data[key] for key in source if "gated" in key] == [source[key] for key in source if "gated" in key]
    assert data["tags"] == ["quantized", "mixed-precision", "auto-round", "medical", "not-for-all-audiences"]
    assert "language of the source's card is not plain text" in " ".join(card.notes)  # YAML reads `no` as false.


def test_metadata_that_aliases_blow_up_is_left_out(report, no_images):
    levels = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 50)}]\n" for n in range(1, 5))
    (report.checkpoint / "README.source.md").write_text(f"---\na0: &a0 x\n{levels}extra_gated_fields: *a4\n---\n")
    assert "extra_gated_fields" not in wb.model_card(report).metadata


def test_it_says_how_kl_was_measured_and_where_the_format_was_checked(report):
    text = (report.checkpoint / "README.md").read_text()
    assert "KL(source ‖ checkpoint)" in text
    assert "not loaded in transformers with auto-round. Tiny checkpoints in the same format were" in text


def test_the_widths_show_the_embedding_and_values_stand_at_their_bars(report):
    assert {"embedding", "head"} <= {x.get_text() for x in wb.plots.bit_map(report).get_yticklabels()}
    ax = wb.plots.kl_by_domain(report)
    assert sorted(x.get_position()[0] for x in ax.texts[:-1]) == pytest.approx(
        sorted(x.get_width() for x in ax.patches)
    )
    points = [bars.lines[0].get_xdata()[0] for bars in wb.plots.kl_difference(report).containers]
    assert points == pytest.approx([report.gain(baseline).mean for baseline in report.results[1:]])


def test_the_transformers_snippet_runs(report, no_images):
    (code,) = re.findall(r"```python\n(.*?)```", wb.model_card(report).text, re.DOTALL)
    exec(code.replace(body.HERE, report.checkpoint.as_posix()), names := {})
    assert names["model"](**names["tokenizer"]("Hello", return_tensors="pt")).logits.isfinite().all()


def test_the_commands_reproduce_the_checkpoint(finished, report, tmp_path, monkeypatch, no_images):
    commands = re.findall(r"```bash\nworkbench (.*?)```", (report.checkpoint / "README.md").read_text(), re.DOTALL)
    shutil.copytree(finished / "model", tmp_path / body.SAVED_SOURCE)
    shutil.copy(report.checkpoint / "workbench_recipe.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    for command, folder in zip(commands, ("rebuilt", "out/checkpoint"), strict=True):
        words = shlex.split(command.replace("\\\n", ""))
        words[words.index("path/to/file-1")] = str(finished / "words.txt")
        CliRunner().invoke(app, words, catch_exceptions=False)
        written = (tmp_path / folder / "model.safetensors").read_bytes()
        assert written == (report.checkpoint / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("factors", "words"),
    [
        ((2, 2, 2, 2), "KL is 50% lower"),
        ((0.8, 1.2, 0.8, 1.3), "no measurable gain over"),
        ((0.5, 0.5, 0.5, 0.5), "KL is higher than that of"),
    ],
)
def test_the_verdict_follows_the_paired_interval(report, no_images, factors, words):
    ours = report.results[0].model_copy(update={"kl": [0.1] * 16})
    rival = ours.model_copy(update={"name": "rival", "kl": [0.1 * factor for factor in factors * 4]})
    assert words in wb.model_card(replace(report, results=[ours, rival])).text


def test_no_gain_is_claimed_over_a_smaller_baseline(report):
    assert "no gain is claimed" in replace(report, results=report.results[:2]).conclusion


def test_writing_again_keeps_the_sources_card_and_the_users_edits(report, no_images):
    first = wb.model_card(report)
    assert wb.model_card(report).text == first.text
    assert not list(report.checkpoint.glob("README.edited*"))
    first.path.write_text(first.text + "My own words.\n")
    assert "README.edited.md" in wb.model_card(report).notes[-1]
    assert (report.checkpoint / "README.edited.md").read_text().endswith("My own words.\n")
    assert (report.checkpoint / "README.source.md").read_text() == SOURCE_CARD


@pytest.mark.parametrize("source_card", [b"---\nlicense: [\n---\n", b"---\n- a list\n---\n", b"\xff\xc0", b""])
def test_no_licence_is_made_up(report, no_images, source_card):
    (report.checkpoint / "README.source.md").write_bytes(source_card)
    card = wb.model_card(report)
    assert "license" not in card.metadata
    assert "states no licence" in card.notes[-1]


@pytest.mark.parametrize("name", ["<img src=x>", "[a](b) *c* _d_ `e`", "$x$ | y", "# a\n```", "![a](http://b)"])
def test_names_stay_text(report, no_images, name):
    renderer = MarkdownIt("commonmark").enable("table")

    def tags(name):
        named = replace(report, model=name, text=name, domains=[name, "code"] * 8)
        domains = {name: 0.0, "code": 0.0}
        results = [result.model_copy(update={"kl_p99_by_domain": domains}) for result in report.results]
        card = wb.model_card(replace(named, results=results), include_private=True)
        return re.findall(r"<\w+", renderer.render(card.text))

    assert tags(name) == tags("plain")
    (words,) = renderer.parse(markdown.text(name))[1].children
    assert words.content == " ".join(name.split())
    assert "$" not in markdown.text(name)


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "gguf"])
def test_each_target_says_how_to_load_it(report, target):
    text = "\n".join(body.loading(replace(report, recipe=report.recipe.changed(target=target)), "me/mixed"))
    assert ("mlx_lm" if target == "mlx" else "vllm serve me/mixed") in text
    assert ("replaced by stand-ins" in text) == ("capability 8.0 or later" in text) == (target != "mlx")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        compile(code, "the card", "exec")


def test_a_data_free_recipe_claims_no_calibration(llama, tmp_path, no_images):
    found = wb.search(wb.analyze(llama, data_free=True), "6bpw")
    checkpoint = wb.quantize(llama, found.recipe, tmp_path / "checkpoint")
    text = wb.model_card(wb.evaluate(llama, checkpoint, tiny.TEXT, samples=2, seq_len=32)).text
    assert "estimated without data" in text
    assert "**Calibration:** none" in text
    assert "--text" not in text


def test_a_stale_report_or_a_bad_id_is_refused(finished, report):
    with pytest.raises(wb.WorkbenchError, match="no Hub id"):
        wb.model_card(report, repo_id="me/x; rm")
    wb.quantize(finished / "model", report.recipe, report.checkpoint, rounding="rtn")
    with pytest.raises(wb.WorkbenchError, match="written again after this report"):
        wb.model_card(report)
    shutil.rmtree(report.checkpoint)
    with pytest.raises(wb.WorkbenchError, match="no longer at"):
        wb.model_card(report)
