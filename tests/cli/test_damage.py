"""At the command line, damaged input is refused in one line, before long work, and no file changes."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

from tests.support import tiny
from workbench.checkpoint.tensor_files import INDEX
from workbench.sensitivity import storage
from workbench.util.files import MAX_JSON_BYTES

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
SHARD = "part-0.safetensors"
RUN = "--budget 7bpw --samples 4 --seq-len 16 --out job"


@pytest.fixture
def refused(workbench, tmp_path, monkeypatch):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    def check(words, *arguments):
        before = files()
        with monkeypatch.context() as patch:
            patch.setattr("workbench.model.runner.build_skeleton", None)
            message, output = workbench(*arguments)
        assert str(message).startswith("error: ")
        assert words in message
        assert "\n" not in message
        assert (output, files()) == ("", before)

    return check


def write(file, content):
    return lambda folder: (folder / file).write_bytes(content)


def cut(file, end):
    return lambda folder: (folder / file).write_bytes((folder / file).read_bytes()[:end])


def remove(pattern, leaving=None):
    def damage(folder):
        for path in folder.glob(pattern):
            path.unlink()
        if leaving:
            (folder / leaving).write_bytes(b"never opened")

    return damage


def shard_of(tensors, data_bytes):
    entries = {name: {"dtype": d, "shape": shape, "data_offsets": span} for name, (d, shape, span) in tensors.items()}
    header = json.dumps(entries).encode()

    def damage(folder):
        (folder / INDEX).unlink()
        (folder / SHARD).write_bytes(len(header).to_bytes(8, "little") + header + bytes(data_bytes))

    return damage


def first_of_three(folder):
    (folder / SHARD).rename(folder / "model-00001-of-00003.safetensors")
    for path in (folder / INDEX, *folder.glob("part-*")):
        path.unlink()


def index_of(file):
    return write(INDEX, json.dumps({"weight_map": {"a": file}}).encode())


MODELS = {
    "truncated: it has": cut(SHARD, -10),
    "truncated inside its header": cut(SHARD, 20),
    "is damaged": cut(SHARD, 0),
    "Cannot read the shard": remove(SHARD),
    "has 1 of its 3 shards": first_of_three,
    "git lfs pull": write(SHARD, LFS),
    "the limit is 100,000,000": write(SHARD, (2**40).to_bytes(8, "little") + b"{}"),
    "overlaps": shard_of(dict.fromkeys("ab", ("U8", [8], [0, 8])), 8),
    "does not fit its bytes": shard_of({"a": ("F32", [8], [0, 8])}, 8),
    "as C64, which we cannot read": shard_of({"a": ("C64", [1], [0, 8])}, 8),
    "impossible shape": shard_of({"model.layers.0.mlp.experts.down_proj": ("BF16", [2**40, 0, 8], [0, 0])}, 0),
    "lack their expert_up tensor": shard_of(
        {
            "model.layers.0.mlp.experts.0.up_proj.weight": ("BF16", [2, 2], [0, 8]),
            "model.layers.0.mlp.experts.1.down_proj.weight": ("BF16", [2, 2], [8, 16]),
        },
        16,
    ),
    "already packed to integers": shard_of({"model.layers.0.mlp.up_proj.qweight": ("I32", [1, 2], [0, 8])}, 8),
    "lm_head.weight twice": shard_of({"lm_head.weight": ("BF16", [2, 2], [0, 8])}, 8),
    "outside its folder, to '../x'": index_of("../x"),
    "outside its folder, to '/x'": index_of("/x"),
    "invalid file name": index_of("a\0"),
    "which no shard holds": index_of(SHARD),
    "no valid weight_map": write(INDEX, b"{}"),
    "only pickled weights": remove("*safetensors*", "pytorch_model.bin"),
    "no .safetensors file": remove("*safetensors*", "model.gguf"),
    "no config.json": remove("config.json"),
    "adapter_config.json is not valid JSON": remove("config.json", "adapter_config.json"),
    "config.json is not valid JSON": cut("config.json", -10),
    "the key 'a' twice": write("config.json", b'{"a": 1, "a": 2}'),
    "nests deeper than 64": write("config.json", b"[" * 100_000),
}


@pytest.mark.parametrize("words", MODELS)
def test_damaged_models(refused, llama, tmp_path, words):
    MODELS[words](tiny.sharded(llama, tmp_path / "model"))
    refused(words, "inspect model")
    refused(words, "quantize model --recipe w4a16 --out q")
    refused(words, "run model", RUN)


def test_a_damaged_tokenizer(refused, llama, tmp_path):
    write("tokenizer.json", LFS)(shutil.copytree(llama, tmp_path / "model"))
    refused("git lfs pull", "quantize model --recipe w4a16 --out q")
    write("tokenizer.json", b"{")(tmp_path / "model")
    refused("Cannot load the tokenizer", "run model", RUN)


RESPONSE = SimpleNamespace(headers={}, request=None)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (errors.GatedRepoError("403", response=RESPONSE), "is gated"),
        (errors.RepositoryNotFoundError("404", response=RESPONSE), "neither a folder nor a model"),
        (errors.LocalEntryNotFoundError("No route\nto it"), "the connection"),
    ],
)
def test_hub_models_that_cannot_be_had(refused, monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    refused(words, "run someone/model", RUN)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"a few words", "Add text"),
        ("a.txt", b"caf\xe9 au lait", "Save it as UTF-8"),
        ("a.txt", bytes(4000), "has zero bytes"),
        ("a.txt", "Привет, мир и все".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.pdf", b"%PDF-1.7\n\xe2\xe3", "not UTF-8 or UTF-16 text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "cut sh', "line 2"),
        ("a.jsonl", b'{"words": "a", "tags": ["b"]}', "only the fields words, tags"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "twice"),
        ("a.jsonl", b'{"text": {"en": "a"}}', "row 1 is neither text nor"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-4], "damaged gzip"),
        ("a.csv", b"a,b\n1,2", "no column of text"),
        ("a.csv", b"text,text\na,b", "`text` twice"),
        ("a.csv", b"text,id\none, two,1", "line 2, has more cells"),
        ("a.csv", b'id,text\n1,"open\n2,b', "Check its quotes"),
        ("a.parquet", LFS, "git lfs pull"),
        ("a.parquet", b"PAR1 cut", "is damaged"),
    ],
)
def test_unusable_text(refused, llama, tmp_path, file, content, words):
    (tmp_path / file).write_bytes(content)
    refused(words, "run", llama, "--text", file, RUN)


def autoround(*keys):
    return json.dumps({"bits": 4, "extra_config": {key: {"bits": 16} for key in keys}})


RECIPES = {
    "not valid JSON": '{"bits": 4,',
    "must hold a JSON object": "[]",
    "the key 'bits' twice": '{"bits": 4, "bits": 8}',
    "Upgrade": '{"format": "workbench-recipe", "format_version": 99}',
    "is not a workbench-recipe": '{"format": "workbench-report", "format_version": 1}',
    "nests deeper than 64": '{"a":' * 65 + "1" + "}" * 65,
    "at most 10,000 can be patterns": autoround(*(f".*{number}" for number in range(10_001))),
    "not a valid regex": autoround("(?a)(?u)."),
    "(x{9999}){9999}' takes too long": autoround("(x{9999}){9999}"),
    "takes too long": autoround(r"(.*)(.*)(.*)(.*)\1\2\3\4\d{9}"),  # Quick for one name, and slow for many.
}


@pytest.mark.parametrize("words", RECIPES)
def test_damaged_recipes(refused, models, tmp_path, monkeypatch, words):
    monkeypatch.setattr("workbench.util.names.REGEX_SECONDS", 0.1)
    (tmp_path / "r.json").write_text(RECIPES[words])
    refused(words, "quantize", models("deep"), "--recipe r.json --out q")


def test_an_oversized_recipe(refused, tmp_path):
    with (tmp_path / "r.json").open("wb") as stream:
        stream.truncate(MAX_JSON_BYTES + 1)
    refused("larger than 100,000,000 bytes", "check r.json")


@pytest.mark.parametrize(
    ("budget", "words"), [("4,500GB", "Write 4500 or 4.500"), ("4.5", "no clear unit"), ("4 5GB", "Cannot read")]
)
def test_ambiguous_budgets(refused, llama, budget, words):
    refused(words, "run", llama, "--out job --budget", Path(budget))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("quantize model --recipe w4a16 --out model", "overlaps the source"),
        ("quantize model --recipe w4a16 --out link/q", "overlaps the source"),
        ("quantize model --recipe w4a16 --out mine", "holds other files"),
        ("quantize model --recipe w4a16 --out words.txt", "is a file"),
        ("run model --budget 7bpw --out model", "overlaps the source"),
        ("run model --budget 7bpw --out mine", "not from an earlier run"),
        ("analyze model --text words.txt --out words.txt", "is the input file"),
        ("analyze model --out mine", "is a folder"),
        ("analyze model --out words.txt/s.npz", "not a writable folder"),
    ],
)
def test_outputs_that_would_destroy_files(refused, llama, tmp_path, command, words):
    (tmp_path / "link").symlink_to(shutil.copytree(llama, tmp_path / "model"))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "recipe.json").write_text("Flour, eggs and milk.")
    refused(words, command)


@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_sensitivities_that_are_another_models_newer_or_damaged(refused, sens, llama, tmp_path, monkeypatch):
    sens.save(tmp_path / "s.npz")
    tiny.altered(llama, tmp_path / "tuned", lambda tensors: tensors["lm_head.weight"].mul_(2))
    refused("other weights", "search s.npz --model tuned --budget 7bpw --out r.json")
    refused("other weights", "quantize tuned --recipe w4a16 --rounding gptq --sensitivity s.npz --out q")
    cut("s.npz", -100)(tmp_path)
    refused("is damaged", "search s.npz --budget 7bpw --out r.json")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        sens.save(tmp_path / "s.npz")
    refused("Upgrade", "search s.npz --budget 7bpw --out r.json")


@pytest.mark.parametrize(
    ("file", "content"), [("a.db", "My notes" * 20), ("a.log", "My notes\n"), ("a.log", '{"op_code": 99}\n')]
)
def test_storage_that_holds_no_study(refused, sens, tmp_path, file, content):
    (tmp_path / file).write_text(content)
    refused("study storage", "search", sens.save(tmp_path / "s.npz"), "--budget 7bpw --out r.json --storage", file)


@pytest.mark.parametrize(("version", "words"), [(99, "Upgrade"), (1, "Field required")])
def test_reports_that_are_newer_or_damaged(refused, tmp_path, version, words):
    (tmp_path / "r.json").write_text(json.dumps({"format": "workbench-report", "format_version": version}))
    refused(words, "card r.json")
