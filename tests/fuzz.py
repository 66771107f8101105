"""Feeds damaged input to every parser that we wrote. Any error but `WorkbenchError` is a fault.

The tests run a few cases of each. For a longer run: `python -m tests.fuzz --seconds 180`.
"""

import argparse
import gzip
import io
import json
import math
import os
import random
import shutil
import sqlite3
import tempfile
import time
import traceback
import warnings
import zlib
from collections import Counter
from contextlib import closing
from functools import cached_property
from pathlib import Path

import numpy as np

import workbench as wb
from tests.support import tiny
from tests.support.configs import CONFIGS, PUBLISHED
from tests.support.mutations import ODD_NUMBERS, damaged_bytes, damaged_json, damaged_name
from workbench.checkpoint.header import DTYPES
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.tensor_files import INDEX
from workbench.cli import options as cli_options
from workbench.searching.space import Constraints, Space
from workbench.targets import TARGETS
from workbench.text.documents import read_domains
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.text.sequences import Sequences, cut_sequences
from workbench.util.console import parse_bytes

PARSERS = (
    "header",
    "index",
    "model",
    "checkpoint",
    "recipe",
    "budget",
    "pin",
    "text",
    "sensitivity",
    "report",
    "seen",
    "study",
)
SEQUENCES = Sequences(np.arange(64, dtype=np.int32).reshape(2, 32), ("a", "b"))
W4 = {"bits": 4, "group_size": 32, "extra_config": {}}
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": [{"type": "text", "text": "So."}]}]
ROWS = [{"text": "één, twee"}, {"messages": CHAT}, {"instruction": "Do", "input": "it", "output": "Done"}]
ROWS += [{"conversations": [{"from": "human", "value": "三"}]}, {"prompt": CHAT[:1], "completion": CHAT[1:]}]
FP8 = {"quant_method": "fp8", "weight_block_size": [48, 48]}


class Fuzzer:
    """Each of PARSERS is a method that damages a sound input, reads it, and uses what was read."""

    def __init__(self, models, folder):
        self.models, self.llama, self.folder = models, models("llama"), folder
        self.faults = {}  # By the line that raised: the case that shows it, and the traceback.

    def run(self, parser, seeds):
        outcomes = Counter()
        for seed in seeds:
            self.scratch = Path(tempfile.mkdtemp(dir=self.folder))
            try:
                with warnings.catch_warnings(action="ignore"):
                    getattr(self, parser)(random.Random(seed))
                outcomes["read"] += 1
            except wb.WorkbenchError:
                outcomes["refused"] += 1
            except Exception as error:
                outcomes["faults"] += 1
                frame = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename][-1]
                place = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                self.faults.setdefault(place, f"{parser}, seed {seed}\n{traceback.format_exc(-3)[-1200:]}")
            shutil.rmtree(self.scratch)
        return outcomes

    def header(self, chance):
        data = (self.llama / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        opening = damaged_bytes(data[:end], chance)
        if chance.random() < 0.6:
            opening = _header(damaged_json(json.loads(data[8:end]), chance))
        self._write("model.safetensors", opening + data[end:])
        shutil.copy(self.llama / "config.json", self.scratch)
        _show(wb.inspect(self.scratch))

    def index(self, chance):
        shutil.copytree(self._sharded, self.scratch, dirs_exist_ok=True)
        self._write_damaged(INDEX, json.loads((self._sharded / INDEX).read_text()), chance)
        _show(wb.inspect(self.scratch))

    def model(self, chance):
        """Sound files whose config, names, shapes and types make no sense together."""
        source = self._write_odd(chance.choice(self._sources), chance)
        target = chance.choice(list(TARGETS))
        _show(wb.inspect(source, target=target, gpu_memory=chance.choice([None, "24GB"])))
        if chance.random() < 0.2:
            wb.quantize(source, W4, self.scratch / "out", target=target)

    def checkpoint(self, chance):
        _show(wb.check(self._write_odd(chance.choice(self._checkpoints), chance)))

    def recipe(self, chance):
        data, model = chance.choice(self._recipes), chance.choice([None, self.llama])
        if isinstance(data, bytes):
            recipe = wb.Recipe.load(self._write("types.txt", damaged_bytes(data, chance)))
        else:
            recipe = wb.Recipe.load(self._write_damaged("recipe.json", data, chance))
        _show(recipe)
        assert wb.Recipe.load(recipe.save(self.scratch / "saved.json")).layer_map.entries == recipe.layer_map.entries
        if (action := chance.random()) < 0.45:
            _show(wb.check(recipe, model=model))
        elif action < 0.97:
            recipe.export(chance.choice([None, None, *TARGETS]), model=model, repair=model is not None)
        else:
            wb.quantize(self.llama, recipe, self.scratch / "out", repair=True, samples=2, seq_len=8)

    def budget(self, chance):
        sound = chance.choice(["200000", "0.2MB", "0,0002 GiB", "60%", "5.3bpw", "6 bits", "2e5", "1,200,000.5"])
        budget = chance.choice([damaged_name(sound, chance)] * 9 + [chance.choice(ODD_NUMBERS)])
        assert self._space.smallest.bytes <= self._space.budget_bytes(budget) <= self._space.largest.bytes
        parse_bytes(budget, "--max-memory")

    def pin(self, chance):
        sound = ["q_proj=8", "layers.[0-1,2].mlp=4", "*_proj=16", "lm_head=8", "model.layers.1.mlp.down_proj=8"]
        pins = cli_options.pins([chance.choice(sound), damaged_name(chance.choice(sound), chance)])
        Space(self._space.layout, Constraints(chance.choice(list(TARGETS)), pins=pins))

    def text(self, chance):
        if chance.random() < 0.4:
            path = self._write_damaged("a.json", ROWS, chance)
        else:
            name, data = chance.choice(self._texts)
            path = self._write(name, damaged_bytes(data, chance))
        cut_sequences(read_domains(path), self._tokenizer, 8, 8, 0)

    def sensitivity(self, chance):
        sound, path = self._job / "sensitivity.npz", self.scratch / "s.npz"
        with np.load(sound) as file:
            arrays = dict(file)
        if (kind := chance.random()) < 0.2:
            path.write_bytes(damaged_bytes(sound.read_bytes(), chance))
        elif kind < 0.3:
            old = arrays[name := chance.choice(list(arrays))]
            np.savez(path, **arrays | {name: chance.choice([old[1:], old[None], old.astype(str), old * np.nan, -old])})
        else:
            description = damaged_json(json.loads(zlib.decompress(arrays["description"])), chance)
            packed = np.frombuffer(zlib.compress(json.dumps(description).encode()), np.uint8)
            np.savez(path, **arrays | {"description": packed})
        loaded = wb.Sensitivity.load(path)
        _show(loaded)
        _show(wb.search(loaded, "7bpw", trials=0))

    def report(self, chance):
        sound = json.loads((self._job / "report.json").read_text())
        sound["tasks"] = {"sums": {"acc": {"source": 0.5, "checkpoint": 0.25}}}
        report = wb.Report.load(self._write_damaged("report.json", sound, chance))
        _show(report)
        report.to_json()

    def seen(self, chance):
        sound = json.loads(SeenText.of([SEQUENCES]).to_bytes())
        SeenText.load(self._write_damaged(SEEN_TEXT_FILE, sound, chance).parent).overlaps(SEQUENCES)

    def study(self, chance):
        name = chance.choice(["study.log", "study.log", "study.db"])
        data = (self._job / name).read_bytes()
        path = self._write(name, damaged_bytes(data, chance) if (raw := chance.random() < 0.4) else data)
        if not raw and name == "study.log":
            records = damaged_json([json.loads(line) for line in data.splitlines()], chance)
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        elif not raw:
            table = chance.choice(["study_user_attributes", "trial_user_attributes", "trial_params", "trial_values"])
            with closing(sqlite3.connect(path)) as database, database:
                database.execute(f"DELETE FROM {table} WHERE rowid = {chance.randint(1, 6)}")
        self._search(self._job, path)

    def _search(self, job, storage):
        _show(wb.search(job / "sensitivity.npz", "7bpw", rounding="rtn", trials=2, storage=storage))

    def _write(self, name, data):
        (self.scratch / name).write_bytes(data)
        return self.scratch / name

    def _write_damaged(self, name, value, chance):
        if chance.random() < 0.15:
            return self._write(name, damaged_bytes(json.dumps(value).encode(), chance))
        return self._write(name, json.dumps(damaged_json(value, chance)).encode())

    def _write_odd(self, model, chance):
        config, tensors = model
        if chance.random() < 0.4:
            config = damaged_json(config, chance)
        else:
            tensors = dict(tensors)
            for name in chance.sample(list(tensors), chance.randint(1, 2)):
                dtype, shape = tensors.pop(name)
                at = chance.randrange(len(shape) + 1)
                odd = (*shape[:at], *chance.choice([(), (0,), (1,), (3,), (33,)]), *shape[at + chance.randint(0, 1) :])
                other_type, other_name = chance.choice(list(DTYPES)), damaged_name(name, chance)
                tensors |= chance.choice(
                    [{}, {name: (other_type, shape)}, {name: (dtype, odd)}, {other_name: (dtype, shape)}]
                )
        entries, size = {}, 0
        for name, (dtype, shape) in tensors.items():
            end = size + math.prod(shape) * DTYPES[dtype][1]
            entries[name], size = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}, end
        (self.scratch / "model").mkdir()
        self._write("model/model.safetensors", _header(entries) + bytes(size))
        return self._write("model/config.json", json.dumps(config).encode()).parent

    @cached_property
    def _sources(self):
        sources = [_described(self.models(family)) for family in ("llama", "granitemoe", "mixtral", "gemma3", "gpt2")]
        config, plain = sources[0]
        fp8, mxfp4 = dict(plain), {name: entry for name, entry in plain.items() if ".mlp." not in name}
        for name in (name for name in plain if "_proj" in name):
            scale = [math.ceil(size / 48) for size in plain[name][1]]
            fp8 |= {name: ("F8_E4M3", plain[name][1]), f"{name}_scale_inv": ("F32", scale)}
        for stack, shape in (("gate_up_proj", (2, 128, 2)), ("down_proj", (2, 64, 2))):
            name = f"model.layers.0.mlp.experts.{stack}"
            mxfp4 |= {f"{name}_blocks": ("U8", (*shape, 16)), f"{name}_scales": ("U8", shape)}
            mxfp4[f"{name}_bias"] = ("BF16", shape[:2])
        oss = config | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
        return [*sources, (config | {"quantization_config": FP8}, fp8), (oss, mxfp4)]

    @cached_property
    def _checkpoints(self):
        targets = (name for name in TARGETS if name != "gguf")  # targets/gguf/test_reading.py fuzzes that header.
        return [_described(wb.quantize(self.llama, W4, self.folder / name, target=name)) for name in targets]

    @cached_property
    def _recipes(self):
        ours = [wb.Recipe.load(source).to_json() for source in (PUBLISHED, self._job / "recipe.json")]
        return [*CONFIGS.values(), PUBLISHED, *ours, *ours, b"^blk\\.0\\.attn_(q|k)=q8_0\nffn_.{2,4}=q4_0\n"]

    @cached_property
    def _texts(self):
        import pyarrow.parquet

        table, parquet, arrow = pyarrow.table({"text": ["één", "twee"]}), io.BytesIO(), io.BytesIO()
        pyarrow.parquet.write_table(table, parquet)
        with pyarrow.ipc.new_stream(arrow, table.schema) as writer:
            writer.write_table(table)
        lines, cells = "\n".join(map(json.dumps, ROWS)).encode(), 'id,text,n\n1,"a, ""b""\nc",2\n2,三,3\n'
        texts = {"a.jsonl": lines, "a.jsonl.gz": gzip.compress(lines, mtime=0), "a.txt": "één twee".encode("utf-16")}
        texts |= {"a.csv": cells.encode(), "a.tsv": cells.replace(",", "\t").encode("utf-16")}
        return list((texts | {"a.parquet": parquet.getvalue(), "a.arrow": arrow.getvalue()}).items())

    @cached_property
    def _job(self):
        job = self.folder / "job"
        sensitivity = wb.analyze(self.llama, tiny.TEXT, samples=8, seq_len=32)
        sensitivity.save(job / "sensitivity.npz")
        wb.search(sensitivity, "7bpw", rounding="rtn", trials=0).recipe.save(job / "recipe.json")
        checkpoint = wb.quantize(self.llama, job / "recipe.json", job / "checkpoint")
        wb.evaluate(self.llama, checkpoint).save(job / "report.json")
        for name in ("study.log", "study.db"):
            self._search(job, job / name)
        return job

    @cached_property
    def _sharded(self):
        return tiny.sharded(self.llama, self.folder / "sharded")

    @cached_property
    def _space(self):
        return Space(open_source(self.llama).layout, Constraints())

    @cached_property
    def _tokenizer(self):
        return tiny.tokenizer()


def _header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def _described(folder):
    source = open_source(folder)
    return source.config, {name: (tensor.dtype, tensor.shape) for name, tensor in source.tensors.items()}


def _show(result):
    repr(result)
    result._repr_html_()


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", default=PARSERS, help=f"Default: {' '.join(PARSERS)}.")
    options.add_argument("--seconds", type=float, default=180, help="Of CPU time, shared among the parsers.")
    options.add_argument("--seed", type=int, default=1000, help="Of the first case.")
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ |= {"WORKBENCH_CACHE": str(folder / "cache"), "WORKBENCH_PROGRESS": "0"}
        fuzzer = Fuzzer(lambda family: tiny.build(family, Path(tempfile.mkdtemp(dir=folder))), folder)
        for parser in arguments.parsers:
            outcomes = fuzzer.run(parser, [arguments.seed])  # Untimed: it also makes the sound inputs.
            end = time.process_time() + arguments.seconds / len(arguments.parsers)
            while time.process_time() < end:
                outcomes += fuzzer.run(parser, [arguments.seed + outcomes.total()])
            print(f"{parser}: {outcomes.total()} cases, {dict(outcomes)}", flush=True)
    raise SystemExit("\n".join(f"{place}: {case}" for place, case in fuzzer.faults.items()) or 0)


if __name__ == "__main__":
    main()
