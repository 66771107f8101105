"""Tiny vision-language models with their processors, and chats about images."""

import io
import json
import random

from PIL import Image

from tests.support import tiny

TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'] }}: {% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}PLACE{% else %}{{ part['text'] }}{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
FAMILIES = ("idefics3", "gemma3", "qwen3_vl")


def build(family, folder):
    """Each gives an image four placeholders."""
    import transformers as tf

    tokenizer = tiny.tokenizer()
    if family == "qwen3_vl":
        return _build_qwen(tokenizer, folder)
    if family == "idefics3":
        images = tf.Idefics3ImageProcessorPil(do_image_splitting=False, max_image_size={"longest_edge": 16})
        images.size = {"longest_edge": 16}
        tokenizer.add_special_tokens({"extra_special_tokens": ["<global-img>"]})
        processor = tf.Idefics3Processor(images, tokenizer, 4, TEMPLATE.replace("PLACE", "<image>"))
        tiny.build(family, folder, image_token_id=processor.image_token_id)
    else:
        marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
        tokenizer = tf.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer, bos_token="<s>", eos_token="</s>", extra_special_tokens=marks
        )
        images = tf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = tf.Gemma3Processor(images, tokenizer, TEMPLATE.replace("PLACE", "<boi>"), 4)
        tiny.build(family, folder, image_token_index=tokenizer.image_token_id)
    processor.save_pretrained(folder)
    return folder


def _build_qwen(tokenizer, folder):
    """Its positions come from the image's grid, and its processor has a part for video, which needs torchvision."""
    import torch
    import transformers as tf

    marks = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
    tokenizer.add_special_tokens({"extra_special_tokens": [*marks.values(), "<|video_pad|>"]})
    tokenizer.chat_template = TEMPLATE.replace("PLACE", "".join(marks.values()))
    tokenizer.save_pretrained(folder)
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = tf.Qwen3VLConfig(
        text_config=tiny.FAMILIES["qwen3"][1] | {"rope_parameters": rope},
        vision_config=vision,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 1024}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def image(seed):
    return Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48)).resize((16, 16))


def png(seed):
    image(seed).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def words(count, seed):
    return " ".join(random.Random(seed).choices(tiny.TEXT.split(), k=count))


def chats(count, first_image=0):
    return [
        {"image": image(first_image + number), "question": words(2, number), "answer": words(3, 1000 + number)}
        for number in range(count)
    ]
