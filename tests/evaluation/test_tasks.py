"""lm-eval asks a model as its users do, and leaves the process as it was."""

import json
import random

import numpy as np
import pytest
import torch
from lm_eval.models.huggingface import HFLM

import workbench as wb
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

REASONING = tiny.CHAT_TEMPLATE + "{% if enable_thinking is not false %}<think>{% endif %}"


@pytest.mark.parametrize(("template", "prompt"), [(REASONING, "<s>user: why</s><s>assistant: "), (None, "why")])
def test_tasks_are_asked_in_the_chat_template_and_keep_the_seeds(llama, tmp_path, monkeypatch, template, prompt):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        return random.seed(7), np.random.seed(7), torch.manual_seed(7)

    def noting(self, requests, **options):
        asked.update(request.args[0] for request in requests)
        return scoring(self, requests, **options)

    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "why", "answer": "so"}))
    task = {"task": "reasons", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
    task |= {"doc_to_text": "text", "doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
    task["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "c")}
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    asked, scoring, tokenizer = set(), HFLM.loglikelihood, tiny.tokenizer()
    monkeypatch.setattr(HFLM, "loglikelihood", noting)
    tokenizer.chat_template = template
    written = wb.quantize(llama, {"bits": 4, "group_size": 32, "extra_config": {}}, tmp_path / "out", rounding="rtn")
    seed()
    expected = draws()
    seed()
    options = {"seq_len": 16, "baselines": False, "tokenizer": tokenizer, "tasks": [str(tmp_path / "task.yaml")]}
    report = wb.evaluate(llama, written, tiny.OTHER_TEXT, **options)
    assert draws() == expected
    assert asked == {prompt}
    assert tokenizer.pad_token is None
    assert wb.Report.load(report.save(tmp_path / "report.json")).to_json()["tasks_in_chat"] == bool(template)
