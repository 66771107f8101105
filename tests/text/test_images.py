"""Images in chat rows, from the file to the measured KL."""

import base64
import json

import numpy as np
import pytest
import torch

import workbench as wb
from tests import SAMPLES
from tests.support import seeing, tiny
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.text import documents
from workbench.text.documents import read_domains
from workbench.text.sequences import cut_sequences
from workbench.text.turns import open_image

SMALL = {"samples": 4, "seq_len": 64}
RECIPE = {"bits": 4, "group_size": 32, "extra_config": {}}
ANSWER = {"role": "assistant", "content": "A"}
ENCODED = base64.b64encode(seeing.png(0)).decode()


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return {family: seeing.build(family, root / family) for family in seeing.FAMILIES}


@pytest.fixture(scope="module")
def opened(seers):
    return tiny.opened(seers["idefics3"])


def asking(*parts, **more):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Q"}]}, ANSWER], **more}


def sequences_of(model, text, count=4, length=64):
    return cut_sequences(read_domains(text), model.tokenizer, count, length, 0, processor=model.processor)


ROWS = {
    "path": asking({"type": "image", "image": "in/a b.png"}),
    "sequences path": asking({"type": "image", "path": "in\\a b.png"}),
    "data url": asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}),
    "anthropic": asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}),
    "listed": asking({"type": "image", "text": None}, images=["in/a b.png"]),
    "ollama": {"messages": [{"role": "user", "content": "Q", "images": [ENCODED]}, ANSWER]},
    "llava": {"image": "in/a b.png", "conversations": [{"from": "human", "value": "<image>\nQ"}, ANSWER]},
    "pair": {"Image": "in/a b.png", "question": "Q", "answer": "A"},
    "exchanges": {"images": ["in/a b.png"], "texts": [{"user": "Q", "assistant": "A", "source": "s"}]},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ROWS)
def test_forms_of_images(tmp_path, form):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a b.png").write_bytes(seeing.png(0))
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[form]))
    for place in (tmp_path / "rows.jsonl", tmp_path):
        (((question, answer),),) = (domain.documents for domain in read_domains(place))
        image, words = question["content"]
        assert (image.read("row"), words, answer) == (seeing.png(0), "Q", ANSWER)


def test_images_in_a_data_set_in_memory_and_in_parquet(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([{"image": seeing.image(0), "caption": "A"}])
    rows.to_parquet(tmp_path / "rows.parquet")
    for text in (rows, tmp_path / "rows.parquet"):
        (chat,) = read_domains(text)[0].documents
        assert open_image(chat.images[0].read("row")).tobytes() == seeing.image(0).tobytes()
        assert chat[1] == ANSWER


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (asking({"type": "image", "url": "https://example.org/a.png"}), "images are not fetched"),
        (asking(image="absent.png"), "absent.png, which is not in"),
        (asking(image=b"not an image"), "cannot be opened"),
        (asking(image=seeing.png(0)[:60]), "cannot be opened"),
        (asking({"type": "image"}), "gives none"),
        (asking({"type": "image"}, images=[seeing.png(0)] * 2), "marks 1 places for 2 images"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(opened, row, words):
    with pytest.raises(wb.WorkbenchError, match=f"Item 2 of the text .*{words}"):
        sequences_of(opened, [*seeing.chats(1), row])


def test_a_row_from_the_hub_cannot_name_a_local_file(opened, tmp_path, monkeypatch):
    (tmp_path / "mine.png").write_bytes(seeing.png(0))
    monkeypatch.setattr("workbench.text.documents.data_set_rows", lambda _: [asking(image=str(tmp_path / "mine.png"))])
    with pytest.raises(wb.WorkbenchError, match="not fetched"):
        sequences_of(opened, "someone/images")


def test_a_stream_from_the_hub_ends_at_a_limit_of_bytes(monkeypatch):
    monkeypatch.setattr(documents, "MAX_FILE_BYTES", 25)
    assert len(list(documents._within_bytes([{"images": [{"bytes": b"0123456789"}]}] * 9))) == 3


def test_an_image_must_fit_a_sequence(opened):
    with pytest.raises(wb.WorkbenchError, match=r"image of 7 tokens.*Raise --seq-len to 192"):
        sequences_of(opened, seeing.chats(2), length=12)


def test_a_text_only_model_and_one_without_a_processor_say_so(llama, models):
    with pytest.warns(wb.WorkbenchWarning, match="reads no images, so those in 20 rows of text are left out"):
        assert not sequences_of(tiny.opened(llama), seeing.chats(20)).images
    with pytest.warns(wb.WorkbenchWarning, match="reads no images"):
        (row,) = sequences_of(tiny.opened(llama), [{"image": "absent.png", "text": seeing.words(50, 0)}], 1).tokens
    assert tiny.tokenizer().decode(row)[1:-1] in seeing.words(50, 0)
    with pytest.raises(wb.WorkbenchError, match="has no processor for images"):
        sequences_of(tiny.opened(models("idefics3")), seeing.chats(20))


@pytest.mark.parametrize("length", [16, 23, 64])
def test_sequences_of_a_long_chat_hold_their_own_images_whole(opened, length):
    parts = []
    for number in range(12):
        parts += [
            {"type": "image", "image": seeing.png(number)},
            {"type": "text", "text": seeing.words(number, number)},
        ]
    sequences = sequences_of(opened, [asking(*parts)], 100, length)
    placeholders = sequences.tokens == opened.source.config["image_token_id"]
    assert placeholders.sum(1).tolist() == [4 * len(files) for files in sequences.images]
    assert not sequences.counted[placeholders].any()
    assert sorted(file for files in sequences.images for file in files) == sorted(map(seeing.png, range(12)))


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_kl_on_an_image_chat_is_that_of_transformers_on_the_text(seers, family, tmp_path):
    from transformers import AutoModelForImageTextToText

    model, row = tiny.opened(seers[family]), asking({"type": "image", "image": seeing.image(3)})
    written = CheckpointWeights(wb.quantize(seers[family], RECIPE, tmp_path / "out", rounding="rtn").path, model)
    ours = Reference(model.runner, sequences_of(model, [row])).compare(written).kl.mean()

    turns = [row["messages"][0], {"role": "assistant", "content": [{"type": "text", "text": "A"}]}]
    processor = model.processor._processor
    inputs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    loaded = AutoModelForImageTextToText.from_pretrained(seers[family], dtype=torch.float32)
    with torch.no_grad():
        log_p = loaded(**inputs).logits[0].log_softmax(-1)
        with model.runner.using(written):
            rounded = {name: x for name, x in model.runner.whole().state_dict().items() if x.numel()}
        loaded.load_state_dict(rounded, strict=False)
        kl = (log_p.exp() * (log_p - loaded(**inputs).logits[0].log_softmax(-1))).sum(-1)
    is_text = inputs["input_ids"][0] < len(tiny.tokenizer())
    assert ours == pytest.approx(float(kl[:-1][is_text[:-1] & is_text[1:]].mean()), rel=1e-3)


@pytest.mark.filterwarnings("ignore:Even a block at a time")
def test_images_reach_analysis_rounding_and_evaluation(seers, tmp_path):
    model = seers["idefics3"]
    first, other = (wb.analyze(model, seeing.chats(30, start), **SMALL) for start in (0, 100))
    np.testing.assert_array_equal(first.text["calibration"].tokens, other.text["calibration"].tokens)
    assert first.key != other.key
    assert not np.allclose(first.to_frame()["kl"], other.to_frame()["kl"], rtol=0.02)
    streamed = wb.analyze(model, seeing.chats(30), cache=False, max_memory="1kB", **SMALL)
    np.testing.assert_allclose(streamed.to_frame()["kl"], first.to_frame()["kl"], rtol=1e-3)

    loaded = wb.Sensitivity.load(first.save(tmp_path / "s.npz"))
    for split, sequences in first.text.items():
        assert loaded.text[split].images == sequences.images != ()
        np.testing.assert_array_equal(loaded.text[split].counted, sequences.counted)
    files = [file for sequences in first.text.values() for shown in sequences.images for file in shown]
    assert len(set(files)) == len(files)

    checkpoint = wb.quantize(model, RECIPE, tmp_path / "out", rounding="gptq", sensitivity=tmp_path / "s.npz")
    held, new, newer = (
        wb.evaluate(model, checkpoint, text, baselines=False).kl
        for text in (None, seeing.chats(30, 200), seeing.chats(30, 300))
    )
    assert new != newer
    assert 0.3 * held < new < 3 * held


def test_prices_on_padded_sequences_are_those_measured_on_their_text(seers):
    rows = [row | {"answer": seeing.words(14, number)} for number, row in enumerate(seeing.chats(12))]
    short = wb.analyze(seers["idefics3"], rows, samples=4, seq_len=128)
    assert [len(shown) for shown in short.text["calibration"].images] == [1] * 4
    audit = short.audit("layers.1.mlp.down_proj", group_size=32)
    assert audit["predicted_kl"][0] == pytest.approx(audit["measured_kl"][0], rel=0.5)


def test_version_2_sensitivities_keep_their_images_and_weights():
    sens = wb.Sensitivity.load(SAMPLES / "sensitivity-v2.npz")
    assert sens.facts.calibration.weights == sens.text["test"].weights == {"shown": 4.0, "told": 1.0}
    assert sens.statistics.fold_shares[np.array(sens.statistics.fold_domains) == "shown"].sum() == pytest.approx(0.8)
    calibration = sens.text["calibration"]
    assert [bool(files) for files in calibration.images] == [domain == "shown" for domain in calibration.domains]
    assert open_image(calibration.images[0][0]).size == (16, 16)
