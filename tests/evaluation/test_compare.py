import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import errors
from markdown_it import MarkdownIt
from matplotlib import pyplot
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import workbench as wb
from tests import SAMPLES
from tests.support import gguf_models, tiny
from tests.support.stored import holds_all_of
from workbench.evaluation import compare
from workbench.evaluation.locating import entrants

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

SMALL = {"text": tiny.OTHER_TEXT, "samples": 6, "seq_len": 32, "prompts": ["Hello"]}
HOSTILE = "<img src=x> **$a_b$** | [c](d) `e`\n# f"
EXPORT = """import sys
from auto_round import AutoRound
for form in sys.argv[3:]:
    rounding = AutoRound(
        sys.argv[1], scheme="W4A16", group_size=32, sym=False, iters=0, disable_opt_rtn=True, disable_model_free=True
    )
    rounding.quantize_and_save(f"{sys.argv[2]}/{form}", format=form)"""


@pytest.fixture(scope="module")
def ours(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    kinds = {"w4": ("w4a16", "autoround"), "w8": ("w8a16", "compressed-tensors"), "mlx": ("w4a16", "mlx")}
    return {name: wb.quantize(llama, x, folder / name, target=target).path for name, (x, target) in kinds.items()}


@pytest.fixture(scope="module")
def comparison(llama, ours):
    return wb.compare(llama, list(ours.values()), **SMALL)


def kl_of(found):
    return dict(zip(found.to_frame()["name"], found.to_frame()["kl"], strict=True))


def test_the_figures_are_those_of_evaluate_and_the_gaps_are_paired(llama, ours, comparison):
    frame = comparison.to_frame().set_index("name")
    assert (frame.index[0], frame.kl.is_monotonic_increasing) == ("w8", True)
    for name, folder in ours.items():
        report = wb.evaluate(llama, folder, tiny.OTHER_TEXT, samples=6, seq_len=32, baselines=False)
        assert (frame.kl[name], frame.bytes[name]) == (pytest.approx(report.kl), tiny.written_bytes(folder))
    assert list(frame.gap[1:]) == pytest.approx(list(frame.kl.diff()[1:]))
    gap = comparison.difference("w4", "w8")
    assert 0 < gap.low < gap.mean < gap.high


def test_tokens_positions_and_generations_are_those_of_transformers(llama, tmp_path, monkeypatch):
    def coarsened(tensors):
        tensors |= {name: (x * 64).round() / 64 for name, x in tensors.items() if "proj" in name}

    seen, fresh = [], compare.fresh_sequences
    monkeypatch.setattr(compare, "fresh_sequences", lambda *given: seen.append(fresh(*given)) or seen[0])
    found = wb.compare(llama, folder := tiny.altered(llama, tmp_path / "coarse", coarsened), **SMALL)
    (entry,), tokens, tokenizer = found.entries, torch.tensor(seen[0][0].tokens).long(), tiny.tokenizer()
    source, model = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (llama, folder))
    with torch.no_grad():
        p, q = (own(tokens).logits.log_softmax(-1) for own in (source, model))
    kl = (p.exp() * (p - q)).sum(-1)
    assert entry.kl == pytest.approx(kl.mean(1).tolist(), rel=1e-3)
    assert entry.kl_by_position == pytest.approx([float(kl[:, a - 1 : b].mean()) for a, b in found.positions], rel=1e-3)
    sequence, place = divmod(int(kl.argmax()), 32)
    assert entry.worst[0].kl == pytest.approx(float(kl.max()), rel=1e-3)
    assert entry.worst[0].context == tokenizer.decode(tokens[sequence, : place + 1][-24:])
    assert entry.worst[0].token == tokenizer.decode(q[sequence, place].argmax())
    chances = [float(logs[sequence, place].max().exp()) for logs in (p, q)]
    assert [entry.worst[0].source_probability, entry.worst[0].probability] == pytest.approx(chances, rel=1e-3)
    assert len({token.context for token in entry.worst}) == 5
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    written = model.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=40, do_sample=False)[0]
    answer = tokenizer.decode(written[len(prompt["input_ids"]) :])
    assert len(entry.generations[0]) > 5
    assert answer.startswith(entry.generations[0].removesuffix("…"))


def test_auto_rounds_three_packings_decode_to_its_own_rounded_weights(llama, tmp_path):
    forms = {"auto_round": "autoround", "auto_gptq": "gptq", "auto_awq": "awq", "fake": "plain"}
    command = [sys.executable, "-c", EXPORT, llama, tmp_path, *forms]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
    found = wb.compare(llama, {x: next((tmp_path / x).rglob("config.json")).parent for x in forms}, **SMALL)
    assert {entry.name: entry.format for entry in found.entries if entry.decoded} == forms
    kl = kl_of(found)
    assert kl["auto_round"] == pytest.approx(kl["auto_gptq"], rel=1e-3) == pytest.approx(kl["auto_awq"], rel=1e-3)
    assert kl["auto_round"] == pytest.approx(kl["fake"], rel=0.05)  # Which is stored in bfloat16.


@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
def test_gptq_in_activation_order_decodes_exactly(llama, tmp_path, form):
    def words(codes):
        shifted = codes.long().unflatten(-1, (-1, 8)) << 4 * torch.arange(8)
        return shifted.sum(-1).to(torch.int32)

    packed, plain, chance = tiny.tensors_of(llama), tiny.tensors_of(llama), torch.Generator().manual_seed(0)
    for name in [name.removesuffix(".weight") for name in packed if "proj" in name]:
        rows, columns = (weight := packed.pop(f"{name}.weight").float()).shape
        groups = torch.randperm(columns, generator=chance) // 32
        zeros = torch.randint(6, 10, (rows, columns // 32), generator=chance)
        scales = (weight.abs().max() / 7 * (1 + torch.rand(zeros.shape, generator=chance))).half()
        codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
        plain[f"{name}.weight"] = (codes - zeros[:, groups]) * scales[:, groups].float()
        parts = {"qweight": words(codes).T, "qzeros": words(zeros.T - int(form == "gptq")), "scales": scales.T}
        packed |= {f"{name}.{leaf}": x.contiguous() for leaf, x in (parts | {"g_idx": groups.int()}).items()}
    section = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "checkpoint_format": form}
    save_file(packed, tiny.altered(llama, tmp_path / "packed", quantization_config=section) / "model.safetensors")
    save_file(plain, tiny.altered(llama, tmp_path / "plain") / "model.safetensors")
    kl = kl_of(wb.compare(llama, [tmp_path / "packed", tmp_path / "plain"], **SMALL))
    assert kl["packed"] == pytest.approx(kl["plain"], rel=1e-5)
    assert kl["plain"] > 1e-4


def test_what_we_cannot_decode_is_run_by_transformers_or_refused(llama, ours, comparison, tmp_path, monkeypatch):
    def undecodable(*_):
        raise wb.WorkbenchError("We do not decode it.")

    monkeypatch.setattr("workbench.evaluation.opening._decoded", undecodable)
    unknown = tiny.altered(ours["w4"], tmp_path / "unknown", quantization_config={"quant_method": "novel"})
    found = wb.compare(llama, [unknown, ours["w8"]], **SMALL)
    (entry,) = found.entries
    assert (entry.decoded, kl_of(found)["w8"]) == (False, pytest.approx(kl_of(comparison)["w8"], rel=0.02))
    assert "transformers ran w8" in " ".join(found.caveats)
    report = wb.evaluate(llama, ours["w8"], tiny.OTHER_TEXT, samples=6, seq_len=32, baselines=False)
    assert report.kl == pytest.approx(kl_of(found)["w8"])
    assert "transformers ran the checkpoint" in repr(report)
    assert re.search("transformers does not run it.*missing tensors", found.refused["unknown"])


def test_other_models_and_tokenizers_are_refused_by_name_and_the_rest_compared(llama, models, ours, tmp_path):
    def foreign(source, name):
        folder = wb.quantize(source, "w4a16", tmp_path / name).path
        (folder / "workbench_recipe.json").unlink()
        return folder

    other = tiny.build("llama", tmp_path / "other", seed=1)
    words = json.loads((file := shutil.copytree(ours["w4"], tmp_path / "words") / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(words))
    cut = shutil.copytree(ours["w4"], tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    known = wb.quantize(other, "w4a16", tmp_path / "known", rounding="weighted", samples=2, seq_len=32)
    given = [foreign(models("deep"), "deeper"), foreign(other, "seed"), known]
    with pytest.warns(wb.WorkbenchWarning, match="deeper is left out"):
        found = wb.compare(llama, [*given, file.parent, cut.parent, tmp_path / "absent", ours["w4"]], **SMALL)
    causes = {"deeper": "num_hidden_layers", "seed": "another model", "known": "other weights"}
    causes |= {"words": "another tokenizer", "cut": "model.safetensors", "absent": "does not exist"}
    assert list(kl_of(found)) == ["w4"]
    assert {name: words for name, words in causes.items() if words not in found.refused[name]} == {}
    with pytest.raises(wb.WorkbenchError, match=r"No checkpoint can be compared\. deeper: "):
        wb.compare(llama, given[:1], **SMALL)


def test_no_sequence_that_a_checkpoint_was_fitted_to_is_measured(llama, tmp_path):
    fitted = wb.quantize(llama, "w4a16", tmp_path / "a", rounding="gptq", text=tiny.TEXT, samples=8, seq_len=32)
    (entry,) = wb.compare(llama, fitted, tiny.TEXT, samples=40, seq_len=32, prompts=[]).entries
    assert entry.held_out.proven


def test_gguf_and_safetensors_files_come_from_the_hub(tmp_path, monkeypatch):
    source = gguf_models.build("llama", tmp_path / "source")
    (files := tmp_path / "files").mkdir()
    for kind, preset in (("Q4_K_M", "w4a16"), ("Q8_0", "w8a16")):
        written = wb.quantize(source, preset, tmp_path / kind, target="gguf").path
        shutil.copy(written / "model.gguf", files / f"tiny-{kind}.gguf")
    repositories, commit = {"a/gguf": files, "b/w4": wb.quantize(source, "w4a16", tmp_path / "w4").path}, "c" * 40

    def download(name, file, revision=None, local_dir=None):
        if not (repositories[name] / file).exists():
            raise errors.RemoteEntryNotFoundError("404", response=type("R", (), {"headers": {}, "request": None}))
        (folder := tmp_path / "hub" / name / commit).mkdir(parents=True, exist_ok=True)
        return shutil.copy(repositories[name] / file, folder / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(
        "huggingface_hub.list_repo_files", lambda name, revision=None: [p.name for p in repositories[name].iterdir()]
    )
    found = wb.compare(source, ["a/gguf:q4_k_m", "local=" + str(tmp_path / "Q4_K_M"), "b/w4", "a/gguf"], **SMALL)
    assert kl_of(found)["gguf:q4_k_m"] == kl_of(found)["local"]
    assert "w4" in kl_of(found)
    assert kl_of(found)["gguf"] == kl_of(found)["local"]  # Without a tag, llama.cpp takes Q4_K_M.
    assert not list((tmp_path / "hub").rglob("*Q8_0*"))


def test_names_are_as_short_as_tells_them_apart():
    places = entrants(["a/x/checkpoint", "b/x/model.gguf", "c/y.gguf", "mine=d"])
    chosen = [name for name, own in places.items() if own.is_named]
    assert (list(places), chosen) == (["a/x", "b/x", "y.gguf", "mine"], ["mine"])
    for places, words in ((["a/x", "a/x"], "given twice"), ([], "Give 1 to 40"), ([3], "Expected a checkpoint")):
        with pytest.raises(wb.WorkbenchError, match=words):
            entrants(places)


def test_the_command_saves_what_loads_again(workbench, llama, ours):
    options = "--text words.txt --samples 2 --seq-len 32 --prompt Hi --out a.json --out a.html --json"
    options += " --include-private"
    status, printed = workbench("compare", llama, ours["w4"], ours["w8"], options)
    assert not status
    assert json.loads(printed) == wb.Comparison.load("a.json").to_json()
    assert Path("a.html").read_text(encoding="utf-8").count("data:image/png") == 3
    assert "would replace" in workbench("compare", llama, ours["w4"], "--out", ours["w4"] / "config.json")[0]


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_of_the_file_opens_whole(tmp_path, version):
    sample = SAMPLES / f"comparison-v{version}.json"
    stored = json.loads(sample.read_text())
    assert holds_all_of(json.loads(wb.Comparison.load(sample).save(tmp_path / "a.json").read_text()), stored)
    assert wb.Comparison.load(tmp_path / "a.json") == wb.Comparison.load(sample)
    for change, words in (({"format_version": 99}, "Upgrade"), ({"domains": ["one"]}, "differ in length")):
        (tmp_path / "b.json").write_text(json.dumps(stored | change))
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.Comparison.load(tmp_path / "b.json")


def test_a_saved_comparison_keeps_what_says_nothing_of_the_user(llama, models, ours, tmp_path):
    other = wb.quantize(models("qwen3"), "w4a16", tmp_path / "secret")
    files = [f"mine={ours['w4']}", shutil.copytree(ours["w8"], tmp_path / "W8A16-g32"), f"theirs={other}", other]
    with pytest.warns(wb.WorkbenchWarning):
        compared = wb.compare(shutil.copytree(llama, tmp_path / "tuned"), files, samples=2, seq_len=32)
        saved = wb.Comparison.load(compared.save(tmp_path / "a.json"))
    assert saved.entries == compared.entries
    assert saved.entries[0].worst and saved.entries[0].generations
    assert list(saved.refused) == ["theirs", "checkpoint 4 (refused)"]
    assert saved.refused["theirs"] == compared.refused["theirs"]


def worded(comparison, words):
    """With `words` wherever a user's or a model's text goes."""
    data = comparison.model_dump()
    for number, entry in enumerate(data["entries"]):
        entry |= {"name": f"{words}{number}", "format": words, "generations": [words]}
        entry["worst"] = [
            x | dict.fromkeys(("context", "token", "source_token", "domain"), words) for x in entry["worst"]
        ]
    data |= {"prompts": [words], "source_generations": [words], "refused": {words: words}, "text": words}
    return wb.Comparison.model_validate(data | {"domains": [words, "other"] * 3})


def test_tokens_names_and_generations_stay_text(llama, ours, comparison, tmp_path):
    folder = shutil.copytree(ours["w4"], tmp_path / "w4")
    report, renderer = wb.evaluate(llama, folder, samples=2, seq_len=32), MarkdownIt("commonmark").enable("table")

    def tags(words):
        found = worded(comparison, words)
        pages = found._repr_html_(), renderer.render(wb.model_card(report, comparison=found).text)
        return [re.findall(r"<(?!span)\w+", page) for page in pages]

    assert tags(HOSTILE) == tags("plain")
    ax = wb.plots.frontier(worded(comparison, "$\\frac$"))
    ax.figure.canvas.draw()
    assert sum("frac" in text.get_text() for text in ax.texts) == 4
    pyplot.close("all")


def test_a_card_takes_only_a_comparison_with_its_own_checkpoint(llama, comparison, tmp_path):
    other = wb.quantize(llama, "w4a16", tmp_path / "other", rounding="weighted", samples=2, seq_len=32)
    with pytest.raises(wb.WorkbenchError, match="not in the comparison"):
        wb.model_card(wb.evaluate(llama, other, baselines=False), comparison=comparison)


def test_files_are_laid_over_the_explorers_frontier(sens, analyses, comparison):
    explorer = wb.explore(sens, "6bpw")
    explorer.overlay(comparison)
    assert {x["name"]: x["kl"] for x in explorer._view.board.scene["others"]} == kl_of(comparison)
    explorer.overlay(None)
    assert explorer._view.board.scene["others"] == []
    with pytest.raises(wb.WorkbenchError, match="The comparison is of other weights"):
        wb.explore(analyses("qwen3")).overlay(comparison)
