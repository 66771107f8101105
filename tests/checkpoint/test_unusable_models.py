"""Objects and adapters that cannot be used get one error that says what to pass."""

import peft
import pytest
import torch
import transformers

import workbench as wb
from tests.support.fine_tunes import ATTENTION, W4, adapted, change_settings, load

pytestmark = [
    pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


def quantized(llama):
    model = load(llama)
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    return model


def packed(llama):
    model = load(llama)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    return model


OBJECTS = {
    "of type NoneType. Pass a folder, a Hub id, or a transformers or PEFT model": lambda _: None,
    "of type OrderedDict": lambda llama: load(llama).state_dict(),
    "of type type": lambda _: transformers.LlamaForCausalLM,
    "of type Linear": lambda _: torch.nn.Linear(2, 2),
    "no language-model head": lambda llama: load(llama).model,
    "already quantized. Pass the folder": quantized,
    "for QLoRA, save the adapter": lambda llama: adapted(packed(llama), **ATTENTION),
    "offloaded": lambda llama: load(llama).to("meta"),
    "acts on prompts": lambda llama: adapted(
        load(llama), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


@pytest.mark.parametrize("words", OBJECTS)
def test_an_object_that_is_no_usable_model_is_refused_with_what_to_pass(llama, tmp_path, words):
    model = OBJECTS[words](llama)
    for call in (
        wb.inspect,
        wb.analyze,
        lambda m: wb.run(m, "6bpw", out=tmp_path / "a"),
        lambda m: wb.quantize(m, W4, tmp_path / "b"),
    ):
        with pytest.raises(wb.WorkbenchError, match=words):
            call(model)
    assert not list(tmp_path.iterdir())


def test_other_arguments_of_the_wrong_type_are_refused_with_what_to_pass(llama, sens, tmp_path):
    model = load(llama)
    for words, call in {
        "the result of `analyze`": lambda: wb.search(model, "6bpw"),
        "a recipe, its file": lambda: wb.quantize(llama, sens, tmp_path / "out"),
        "the result of `search`, `quantize`": lambda: wb.evaluate(llama, model),
        "the result of `evaluate`": lambda: wb.model_card(sens),
        "a recipe, a config or a checkpoint": lambda: wb.check(model),
        "The tokenizer is an object of type int": lambda: wb.analyze(llama, tokenizer=5),
        "holds no tokenizer": lambda: wb.analyze(llama, tokenizer=tmp_path),
    }.items():
        with pytest.raises(wb.WorkbenchError, match=words):
            call()


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("names no base model. Set base_model_name_or_path", {"base_model_name_or_path": None}),
        (
            "base model of the adapter .* does not exist.* Set base_model_name_or_path",
            {"base_model_name_or_path": "/gone"},
        ),
        ("does not fit", {"r": 8}),
        ("only one of them has", {"target_modules": ["q_proj"]}),
        ("only one of them has", {"target_modules": ["q_proj", "v_proj", "o_proj", "k_proj"]}),
        ("changes the base model itself", {"init_lora_weights": "pissa"}),
        ("does not know the peft_type", {"peft_type": "NEW"}),
        ("uses use_something_new", {"use_something_new": True}),
        ("adapter for SEQ_CLS", {"task_type": "SEQ_CLS"}),
    ],
)
def test_an_adapter_that_cannot_be_merged_rightly_is_refused(llama, tmp_path, words, changes):
    adapted(load(llama), **ATTENTION).save_pretrained(tmp_path)
    change_settings(tmp_path, **changes)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(tmp_path)


def test_a_pickled_adapter_is_never_opened(llama, tmp_path):
    adapted(load(llama), **ATTENTION).save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(wb.WorkbenchError, match="only pickled weights"):
        wb.inspect(tmp_path)
