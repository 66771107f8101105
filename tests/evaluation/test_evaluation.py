"""Reports, baselines and lm-eval."""

import json

import pytest
import torch
import transformers
from scipy import stats

import workbench as wb
from tests.support import tiny
from workbench.model.checkpoint_weights import CheckpointWeights


@pytest.fixture(scope="module")
def checkpoint(sens, tmp_path_factory):
    found = wb.search(sens, "6bpw", trials=1)
    return wb.quantize(sens.location, found.recipe, tmp_path_factory.mktemp("evaluated") / "checkpoint")


@pytest.fixture(scope="module")
def report(llama, checkpoint):
    return wb.evaluate(llama, checkpoint)


@torch.no_grad()
def test_figures_agree_with_a_plain_computation(llama, sens, checkpoint, report):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    tokens, written = (
        torch.tensor(sens.text["test"].tokens).long(),
        CheckpointWeights(checkpoint.path, tiny.opened(llama)),
    )
    before = model(tokens, labels=tokens)
    for layer in sens.layout.layers:
        model.get_submodule(layer.name).weight.copy_(written.layer(layer))
    after = model(tokens, labels=tokens)
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=o.logits) for o in (before, after)))
    source, ours = report.rows()[:2]
    assert ours["kl"] == pytest.approx(float(kl.mean()), rel=1e-3)
    assert ours["kl_p99"] == pytest.approx(float(kl.quantile(0.99)), rel=1e-3)
    assert ours["top1"] == pytest.approx(float((before.logits.argmax(-1) == after.logits.argmax(-1)).float().mean()))
    assert [source["perplexity"], ours["perplexity"]] == pytest.approx(
        [float(o.loss.exp()) for o in (before, after)], rel=1e-4
    )


def test_baselines_are_what_the_same_rounding_would_write(llama, sens, report, tmp_path):
    ours, four, eight, mix = report.results[:4]
    head = report.recipe.layer_map.entries["lm_head"]
    config = {
        "bits": 4,
        "group_size": 64,
        "extra_config": {"lm_head": {"bits": head.bits, "group_size": head.group_size}},
    }
    written = wb.quantize(llama, config, tmp_path / "four", rounding="gptq", sensitivity=sens)
    (alone,) = wb.evaluate(llama, written, baselines=False).results
    assert alone.bytes == four.bytes < mix.bytes < eight.bytes and mix.bpw == pytest.approx(ours.bpw, rel=0.02)
    assert alone.kl == pytest.approx(four.kl, rel=1e-3)
    assert report.gain(four)[1:] == pytest.approx(stats.ttest_rel(four.kl, ours.kl).confidence_interval())
    assert [report.verdict(result) for result in (four, eight)] == ["better", "worse"]
    # Apart on average, but by less than they vary between sequences.
    noisy = four.model_copy(update={"kl": [kl * (1.5, 0.6)[sequence % 2] for sequence, kl in enumerate(ours.kl)]})
    assert (report.gain(noisy).mean != 0, report.verdict(noisy)) == (True, "no measurable gain")


def test_it_is_the_written_files_that_are_measured(llama, checkpoint, report, tmp_path):
    for name in ("model.layers.0.mlp.up_proj.scales", "model.norm.weight"):
        damaged = tiny.altered(checkpoint.path, tmp_path / name, lambda tensors, name=name: tensors[name].neg_())
        assert wb.evaluate(llama, damaged, baselines=False).kl > 5 * report.kl


def test_text_that_calibration_or_search_saw_is_passed_over(llama, sens, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    seen = [tokenizer.decode(row) for split in ("calibration", "validation") for row in sens.text[split].tokens]
    with pytest.raises(wb.WorkbenchError, match="calibration and search did not see"):
        wb.evaluate(llama, checkpoint, seen)


def test_figures_by_domain_and_saving(llama, checkpoint, tmp_path):
    (tmp_path / "digits.txt").write_text(" ".join(map(str, range(300))))
    report = wb.evaluate(llama, checkpoint, [tiny.OTHER_TEXT, tmp_path / "digits.txt"], samples=6)
    frame = report.to_frame(by_domain=True).query("name == 'this checkpoint'")
    assert list(frame["domain"]) == ["text", "digits"]
    assert frame["kl"].mean() == pytest.approx(report.kl)
    assert frame["kl_p99"].nunique() == frame["perplexity"].nunique() == 2
    loaded = wb.Report.load(report.save(tmp_path / "report.json"))
    assert (repr(loaded), loaded.checkpoint, loaded.recipe) == (repr(report), checkpoint.path, report.recipe)


def test_another_models_checkpoint_is_refused(llama, models, checkpoint, tmp_path):
    tuned = tiny.altered(llama, tmp_path / "tuned", lambda tensors: tensors["model.norm.weight"].mul_(2))
    for model, words in ((tuned, "other weights"), (models("qwen3"), "other weights than those of qwen3")):
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.evaluate(model, checkpoint)


def test_tasks_run_on_source_and_checkpoint(llama, checkpoint, tmp_path):
    rows = [{"text": tiny.OTHER_TEXT[start : start + 60]} for start in range(0, 240, 60)]
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for row in rows[:3]:  # The source's own answers, so that it gets three of the four right.
        chat = [{"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        written = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        row["answer"] = tokenizer.decode(written, skip_special_tokens=True).partition("\n")[0]
    rows[3]["answer"] = "another"
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "test_split": "test"}
    common["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "c")}
    scoring = {"task": "words", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    scoring["metric_list"] = [{"metric": "bits_per_byte"}]
    writing = {"task": "answers", "output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "answer"}
    writing |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}, "metric_list": [{"metric": "exact_match"}]}
    files = [tmp_path / f"{task['task']}.yaml" for task in (scoring, writing)]
    for file, task in zip(files, (scoring, writing), strict=True):
        file.write_text(json.dumps(common | task))
    report = wb.evaluate(llama, checkpoint, tasks=list(map(str, files)), baselines=False)
    scores = report.tasks["words"]["bits_per_byte"]
    assert scores["source"] != scores["checkpoint"] == pytest.approx(scores["source"], rel=0.02)
    flipped = tiny.altered(checkpoint.path, tmp_path / "flipped", lambda tensors: tensors["model.norm.weight"].neg_())
    answers = wb.evaluate(llama, flipped, tasks=[str(files[1])], baselines=False).tasks["answers"]
    assert answers["exact_match"] == {"source": 0.75, "checkpoint": 0}
    assert "bits_per_byte" in repr(report)
    assert "task (as a chat)" in repr(wb.Report.load(report.save(tmp_path / "report.json")))
    with pytest.raises(wb.WorkbenchError, match="no task file"):
        wb.evaluate(llama, checkpoint, tasks=["absent.yaml"])
