"""Tiny chat models whose tokenizers llama.cpp's converter gets wrong, each in another way."""

import json

import workbench as wb
from tests.support import gguf_converter, gguf_models
from tests.support.gguf_models import SIXTEEN
from workbench.targets.gguf.files import read_header
from workbench.targets.gguf.tokenizing import Vocabulary

CHAT = [
    {"role": "user", "content": "Hello world, it's  2024.\n\n1. Ça coûte 12345"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "and then?"},
]
SMALL = gguf_models.COMMON | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
MARKS = [f"<mark{number}>" for number in range(6)]


def template(start, end, first="{{ bos_token }}"):
    turns = "{% for m in messages %}" + start + "{{ m.role }}\n{{ m.content }}" + end + "\n{% endfor %}"
    return first + turns + "{% if add_generation_prompt %}" + start + "assistant\n{% endif %}"


# Our name for it: (kind of tokenizer, what a fine-tune changes).
CASES = {
    "added_marks": ("gemma", {}),
    "two_stops": ("qwen2", {"stops": ["</s>", MARKS[1]]}),
    "six_stops": ("llama-bpe", {"stops": ["<|end|>", *MARKS[:5]]}),
    "ordinary_stop": ("gpt-2", {"stops": ["</s>", "!"]}),
    "space_only_at_the_start": ("pieces", {"legacy": False}),
    "space_after_marks": ("pieces", {"legacy": True}),
    "stripping_marks": ("pieces", {"rstrip": True, "tokenizer_class": "PreTrainedTokenizerFast"}),
    "another_class": ("smollm", {"tokenizer_class": "GPT2Tokenizer"}),
    "eos_for_training": ("pieces", {"add_eos_token": True}),
    "named_token": ("qwen2", {"pad_token": MARKS[2], "chat_template": template(MARKS[0], "{{ pad_token }}")}),
    "no_bos": ("qwen2", {"bos_token": None}),
}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def base_model(kind, folder, model_type="llama"):
    return gguf_models.build_other(model_type, folder, kind, SMALL)


def tuned(folder, stops=("</s>",), rstrip=False, add_eos_token=False, **settings):
    """Add marks and a chat template to the folder's tokenizer, and save it as transformers 5 does."""
    from transformers import AddedToken, AutoTokenizer

    edit(folder / "tokenizer_config.json", lambda x: x.update({"chat_template": template(*MARKS[:2])} | settings))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(x, rstrip=rstrip, normalized=False) for x in MARKS], special_tokens=True)
    if add_eos_token:
        tokenizer.add_eos_token = True
    tokenizer.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", lambda x: x.update({k: settings[k] for k in {"legacy"} & {*settings}}))
    edit(
        folder / "generation_config.json", lambda x: x.update(eos_token_id=tokenizer.convert_tokens_to_ids(list(stops)))
    )
    return folder


def written(case, root, with_base):
    """Return the model and our file of it. The template is from before the tokenizer was changed."""
    kind, changes = CASES[case]
    folder = base_model(kind, root / "model")
    base = gguf_converter.convert(folder, root / "base.gguf") if with_base else None
    return tuned(folder, **changes), wb.quantize(folder, SIXTEEN, root / "out", gguf_base=base).path / "model.gguf"


def prompt(tokenizer):
    options = {"add_generation_prompt": True, "return_dict": False}
    return [tokenizer.apply_chat_template(CHAT, tokenize=tokenize, **options) for tokenize in (False, True)]


def stops_of(folder):
    return set(json.loads((folder / "generation_config.json").read_text())["eos_token_id"])


def vocabulary_in(path):
    return Vocabulary.of(read_header(path).fields)


def predicted(path, text):
    """The tokens that we expect of llama.cpp. heavy_gguf_tokens.py holds this to the real one."""
    vocabulary = vocabulary_in(path)
    return vocabulary.around(vocabulary.encode(text))
