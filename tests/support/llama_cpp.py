"""The real llama.cpp, which `make llama-cpp` builds. Run as a script, this is the process that calls its library."""

import contextlib
import ctypes
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).parents[2] / ".venv-llama-cpp"
HOME = CHECKOUT / "build"


def logits(gguf_path, token_ids, context=None):
    """[tokens, vocabulary]. Phi-3 takes its long rope factors if `context` exceeds its original length."""
    ids = [int(token) for token in token_ids]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "logits.npy"
        # A process of its own, since llama.cpp aborts on a bad file and brings its own OpenMP.
        _run([sys.executable, "-P", __file__, gguf_path, out, context or len(ids)], json.dumps(ids))
        return np.load(out)


def tokenize(gguf_path, text):
    """With the first and last tokens that the file asks for, and with special tokens read as such."""
    return json.loads(_run([HOME / "bin/llama-tokenize", "-m", gguf_path, "--ids", "--no-escape", "--stdin"], text))


def stops(gguf_path):
    """The tokens at which llama.cpp ends a reply."""
    return set(json.loads(_run([sys.executable, "-P", __file__, gguf_path], "")))


def chat_tokens(gguf_path, messages):
    """The prompt that llama-server makes of a chat with the file's own template."""
    with tempfile.TemporaryDirectory() as folder:
        place = f"{folder}/server.sock"

        def ask(route, **body):
            with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                if connection.sock.connect_ex(place):
                    return {}
                connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
                return json.load(connection.getresponse())

        command = [HOME / "bin/llama-server", "-m", gguf_path, "--host", place, "-c", "256", "-t", "1", "--no-warmup"]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            while "status" not in ask("/health"):
                assert server.poll() is None, "llama-server did not start."
                time.sleep(0.05)
            return ask("/tokenize", content=ask("/apply-template", messages=messages)["prompt"], add_special=True)[
                "tokens"
            ]
        finally:
            server.kill()
            server.wait()


def _run(command, text):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


# The structures of llama.h in the pinned release, as far as we set them. `rest` is room for the fields that follow.
class _ModelOptions(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "devices buffer_overrides"),
        *_fields(c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        *_fields(c_void_p, "tensor_split progress progress_data kv_overrides"),
        *_fields(c_bool, "vocab_only check_tensors use_extra_bufts"),
        ("rest", c_int8 * 128),
    )


class _ContextOptions(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        *_fields(c_int32, "n_threads n_threads_batch"),
        *_fields(c_int32, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        ("rope", c_int32 * 7),
        *_fields(c_void_p, "callback callback_data"),
        *_fields(c_int32, "type_k type_v"),
        ("rest", c_int8 * 128),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        *_fields(c_void_p, "embd pos n_seq_id seq_id"),
        ("logits", POINTER(c_int8)),
    )


def _load(path, vocab_only=False):
    """Returns a caller of the library's functions, and the model."""
    library = ctypes.CDLL(str(HOME / "bin" / ("libllama.dylib" if sys.platform == "darwin" else "libllama.so")))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype, function.argtypes = result, [type(argument) for argument in arguments]
        return function(*arguments)

    call("backend_init", None)
    options, no_devices = call("model_default_params", _ModelOptions), (c_void_p * 1)()
    options.devices, options.n_gpu_layers, options.use_extra_bufts = ctypes.addressof(no_devices), 0, False
    options.vocab_only = vocab_only
    if not (model := c_void_p(call("model_load_from_file", c_void_p, c_char_p(os.fsencode(path)), options))):
        sys.exit("The model did not load.")
    return call, model


def _stops(path):
    call, model = _load(path, vocab_only=True)
    vocabulary = c_void_p(call("model_get_vocab", c_void_p, model))
    tokens = range(call("vocab_n_tokens", c_int32, vocabulary))
    return [token for token in tokens if call("vocab_is_eog", c_bool, vocabulary, c_int32(token))]


def evaluate(path, ids, length):
    call, model = _load(path)
    options = call("context_default_params", _ContextOptions)
    if (options.type_k, options.type_v, options.flash_attn_type) != (1, 1, -1):
        sys.exit("This build's llama_context_params differs from the one declared here.")
    options.n_ctx, options.n_batch, options.n_threads, options.n_threads_batch = length, max(len(ids), 32), 1, 1
    options.type_k = options.type_v = options.flash_attn_type = 0  # A float32 cache, and no flash attention.
    if not (context := c_void_p(call("init_from_model", c_void_p, model, options))):
        sys.exit("The context was refused.")
    batch = _Batch(len(ids), (c_int32 * len(ids))(*ids), logits=(c_int8 * len(ids))(*[1] * len(ids)))
    if call("decode", c_int32, context, batch):
        sys.exit("The tokens were refused.")
    size = call("vocab_n_tokens", c_int32, c_void_p(call("model_get_vocab", c_void_p, model)))
    return np.ctypeslib.as_array(call("get_logits", POINTER(c_float), context), (len(ids), size))


if __name__ == "__main__" and len(sys.argv) == 2:
    print(_stops(sys.argv[1]))
elif __name__ == "__main__":
    np.save(sys.argv[2], evaluate(sys.argv[1], json.load(sys.stdin), int(sys.argv[3])))
