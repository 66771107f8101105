"""What travels with a checkpoint: from a trainer's folder, and from a Hub that is busy or out of reach."""

import hashlib
import io
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import sentencepiece
from huggingface_hub import HfApi, constants, hf_hub_download

import workbench as wb
from tests.support import tiny
from workbench.util.privacy import without_training_record

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

NAME, COMMIT = "someone/model", "c" * 40


def test_only_what_a_loader_declared_code_or_a_licence_needs_is_copied_and_one_note_names_the_rest(llama, tmp_path):
    source = tiny.altered(llama, tmp_path / "trained", auto_map={"AutoModel": "modeling_own.Own"})
    left = ["optimizer.pt", "trainer_state.json", "adapter_config.json", ".env", "train.txt", "train.py", "tokens.json"]
    left += ["sensitivity.npz", "predictions.jsonl", "license_plates.csv"]
    kept = ["LICENSE", "modeling_own.py", "helpers.py", "speakers.pt", "1_Pooling/config.json"]
    for file in (*left, *kept, "checkpoint-500/tokenizer.json", "runs/today/events"):
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        (source / file).write_text("{}")
    (source / "modeling_own.py").write_text("from .helpers import load\nload('speakers.pt', '.env')")
    with pytest.warns(wb.WorkbenchWarning) as notes:
        out = wb.quantize(source, "w8a16", tmp_path / "out").path
    (said,) = (str(note.message) for note in notes if "Not copied" in str(note.message))
    for file in (*left, "checkpoint-500/", "runs/"):
        assert file in said
        assert not (out / file).exists()
    assert all((out / file).exists() and file not in said for file in kept)


def test_a_sentencepiece_model_forgets_the_files_that_it_was_trained_on_and_keeps_its_tokens(tmp_path):
    (text := tmp_path / "secret.txt").write_text(tiny.TEXT.replace(" a", "\na"))
    sentencepiece.SentencePieceTrainer.train(
        input=text, model_writer=(saved := io.BytesIO()), vocab_size=60, minloglevel=2
    )
    models = saved.getvalue(), without_training_record(saved.getvalue())
    assert [b"secret" in model for model in models] == [True, False]
    before, after = (sentencepiece.SentencePieceProcessor(model_proto=x).encode(tiny.OTHER_TEXT) for x in models)
    assert before == after


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """A Hub on this machine. `hub.refusals[kind]` requests of a kind are answered with `hub.status`."""
    state = SimpleNamespace(refusals=Counter(), status=503)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file, wanted = llama / self.path.rpartition("/")[2], self.headers.get("Range")
            kind = "listing" if "/tree/" in self.path else "header" if wanted else file.name
            if state.refusals[kind] > 0:
                state.refusals[kind] -= 1
                return self.answer(state.status, b"")
            if kind == "listing":
                files = [{"type": "file", "path": p.name, "size": 1, "oid": "0"} for p in llama.iterdir()]
                return self.answer(200, json.dumps(files).encode())
            content = file.read_bytes()
            return self.answer(200, content[:100_001] if wanted else content, hashlib.sha256(content).hexdigest())

        do_HEAD = do_GET

        def answer(self, status, body, etag=""):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": COMMIT}.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for name in ("list_repo_files", "parse_safetensors_file_metadata"):
        monkeypatch.setattr(f"huggingface_hub.{name}", getattr(HfApi(endpoint), name))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    yield state
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, llama, tmp_path, status):
    hub.status = status
    hub.refusals.update({"listing": 2, "header": 2, "config.json": 2, "tokenizer.json": 2})
    out = wb.quantize(NAME, "w8a16", tmp_path / "out").path
    assert (out / "tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()
    assert hub.refusals.total() == 0


@pytest.mark.parametrize("kind", ["listing", "header", "config.json", "tokenizer.json"])
def test_a_hub_that_stays_busy_gives_words_and_no_checkpoint(hub, tmp_path, kind):
    if kind == "listing":  # So that the cache alone would make a checkpoint.
        hf_hub_download(NAME, "model.safetensors")
    hub.status, hub.refusals[kind] = 429, 1000
    with pytest.raises(wb.WorkbenchError, match="keeps answering 429"):
        wb.quantize(NAME, "w8a16", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_offline_a_checkpoint_needs_the_tokenizer_in_the_cache(hub, tmp_path, monkeypatch):
    for file in ("config.json", "model.safetensors", "tokenizer_config.json"):
        hf_hub_download(NAME, file)
    with monkeypatch.context() as offline, pytest.raises(wb.WorkbenchError, match=r"tokenizer .* is not in its cache"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        wb.quantize(NAME, "w8a16", tmp_path / "out")
    hf_hub_download(NAME, "tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(wb.WorkbenchWarning, match="only the cached files"):
        assert (wb.quantize(NAME, "w8a16", tmp_path / "out").path / "tokenizer.json").exists()
