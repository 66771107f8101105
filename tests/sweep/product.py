"""One model type through the product, from `inspect` to `evaluate`, for each target."""

import json
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import llama_cpp, tiny
from tests.sweep import small
from workbench.checkpoint.placement import asked_placement
from workbench.model.checkpoint_weights import written_weights
from workbench.targets import target_named


def where(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "workbench" in Path(frame.filename).parts][-1:]
    places = dict.fromkeys(f"{Path(frame.filename).name}:{frame.lineno}" for frame in (*ours, frames[-1]))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]} [{' > '.join(places)}]"


def run(model_type, folder, targets):
    """Leaves `outcome.json`, and for each target that works a checkpoint, our logits and the source's."""
    warnings.simplefilter("ignore")
    try:
        model = small.build(model_type, folder / "source")
    except Exception as error:
        outcome = {"unbuilt": where(error)}
    else:
        outcome = {target: _attempt(model, folder, target) for target in targets}
    (folder / "outcome.json").write_text(json.dumps(outcome))


def _attempt(model, folder, target):
    source, late = folder / "source", False
    checkout = llama_cpp.CHECKOUT if target == "gguf" else None
    try:
        inspected = wb.inspect(source, target=target, llama_cpp=checkout)
        sizes, opened = inspected.sizes, tiny.opened(source, llama_cpp=checkout)
        runtime = "transformers" if "--runtime" in (inspected.refusal or "") else None
        assert asked_placement(inspected.layout), "no loader was asked"
        if inspected.refusal and not runtime:
            raise wb.WorkbenchError(inspected.refusal)
        template = opened.layout_for(target_named(target)).template  # As `run` does before its analysis.
        sens = wb.analyze(source, tiny.TEXT, samples=4, seq_len=32)
        late = True
        writes = _writes_its_own_text(source)
        budget = (2 * sizes[4].bytes + sizes[8].bytes) // 3
        options = {"trials": 0, "rounding": "gptq", "group_sizes": None if template else (32,), "runtime": runtime}
        found = wb.search(sens, budget, (4, 8, 16), target, model=opened, **options)
        written = wb.quantize(opened, found.recipe, folder / target, sensitivity=sens).path
        assert (checked := wb.check(written, runtime=runtime)).ok, checked
        if runtime:
            _assert_kept_from_vllm(source, written)
        report = wb.evaluate(source, written, sensitivity=sens, baselines=False)
        _save_logits(model, source, written, sens.text["test"].tokens)
        return {"kl": report.kl, "writes": writes, "runtime": runtime, "converted": bool(template and template.base)}
    except wb.WorkbenchError as error:
        words = str(error).replace(f"{folder}/", "")
        return {"fault": f"refused after the analysis: {words}"} if late else {"refused": words}
    except (Exception, pytest.fail.Exception) as error:
        return {"fault": where(error)}


def _assert_kept_from_vllm(source, written):
    assert not wb.check(written).ok, "check passes for vLLM what was written for transformers alone"
    with pytest.raises(wb.WorkbenchError, match="would be wrong in vLLM"):
        wb.quantize(source, "w8a16", f"{written}-unasked", target=written.name)


def _writes_its_own_text(source):
    try:
        return bool(wb.analyze(source, samples=2, seq_len=8))
    except wb.WorkbenchError as error:
        assert "Pass --text" in str(error), error
        return False


@torch.no_grad()
def _save_logits(model, source, written, tokens):
    ours, inputs = tiny.opened(source), {"input_ids": torch.tensor(tokens).long(), "use_cache": False}
    original = model(**inputs).logits
    torch.testing.assert_close(ours.runner.whole()(**inputs).logits, original, atol=1e-3, rtol=1e-3)
    with ours.runner.using(written_weights(written, ours)):
        expected = ours.runner.whole()(**inputs).logits
    np.savez(f"{written}.npz", tokens=tokens, original=original.numpy(), expected=expected.numpy())
