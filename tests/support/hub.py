"""A mock of the Hub on this machine: what huggingface_hub needs to upload with LFS, and llama.cpp to download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, COMMIT = "hf_" + "a" * 34, "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs = {}, {}, {}  # By repository, and the last by hash.
        self.requests, self.received = [], []  # Every path, and the hash of each large file that arrived.
        self.room = 1000  # For this many large files. Further ones are refused.


@contextmanager
def mock_hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        for name, value in {"HF_TOKEN": TOKEN, "MODEL_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _sha(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path)
        status, content = self.routed(self.server, path, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", f'"{_sha(content)}"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def routed(self, hub, path, body):
        if path.startswith("/blobs/"):
            if len(hub.blobs) >= hub.room:
                return 400, {"error": "The connection broke."}
            hub.blobs[_sha(body)] = body
            hub.received.append(_sha(body))
            return 200, {}
        if self.command == "POST" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.files else 200
            hub.files.setdefault(name, {})
            hub.private.setdefault(name, asked.get("private") or asked.get("visibility") == "private")
            return status, {"url": f"{hub.url}/{name}"}
        if path.endswith(".git/info/lfs/objects/batch"):
            missing = (own for own in json.loads(body)["objects"] if own["oid"] not in hub.blobs)
            links = [own | {"actions": {"upload": {"href": f"{hub.url}/blobs/{own['oid']}"}}} for own in missing]
            return 200, {"transfer": "basic", "objects": links}
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)(?:/[^/]+)?(?:/(.*))?)?", path)
        if not found or found[1] not in hub.files:
            return 404, {"error": "Repository not found"}
        return self.of_repository(hub, found[1], found[2], found[3], body)

    def of_repository(self, hub, name, route, file, body):
        files = hub.files[name]
        if route == "preupload":
            paths = [own["path"] for own in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith((".gguf", ".safetensors")) else "regular" for path in paths}
            return 200, {"files": [{"path": x, "uploadMode": mode, "shouldIgnore": False} for x, mode in modes.items()]}
        if route == "commit":
            for own in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"):
                files[own["path"]] = hub.blobs[own["oid"]] if "oid" in own else base64.b64decode(own["content"])
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        if route == "refs":
            return 200, {"branches": [{"name": "main", "targetCommit": COMMIT}]}
        if route == "tree":
            return 200, [{"type": "file", "path": x, "size": len(own), "oid": _sha(own)} for x, own in files.items()]
        return (200, files[file]) if route == "resolve" and file in files else (404, {"error": "Entry not found"})

    def log_message(self, *_):
        pass
