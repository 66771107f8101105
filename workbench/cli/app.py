"""The commands. Each checks its output path, calls a public function and shows the result."""

import gc
import io
import json
import os
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb
from workbench.checkpoint.opening import local_folders
from workbench.cli import options as o
from workbench.cli import torchrun
from workbench.cli.options import Gate
from workbench.errors import WorkbenchError, WorkbenchWarning, explaining_full_disk
from workbench.model.model import Model, ModelReference, opened
from workbench.runtime.settings import Runtime
from workbench.targets import target_named
from workbench.util.files import as_path, require_writable

_SINGLE = "the checkpoint"  # What the gate calls one that is in no family.

app = typer.Typer(
    help="Measure, search, write and prove mixed-precision quantizations of language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _strict_json(value: object) -> str:
    """JSON has no Infinity or NaN, so null takes their place."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def _show(result: Any, as_json: bool) -> None:
    print(_strict_json(result.to_json()) if as_json else repr(result))


def _judge(
    result: Any, reports: Mapping[str, Any], gate: Gate, as_json: bool, repo_ids: dict[str, str | None], hint: str = ""
) -> None:
    """Show the result, and how to publish what passes the gate."""
    from workbench.display.card.writing import upload_line

    passed = {name: report for name, report in reports.items() if gate.passes(report)}
    uploads = [upload_line(own, report.checkpoint) for name, report in passed.items() if (own := repo_ids.get(name))]
    if as_json:
        print(_strict_json(result.to_json() | gate.to_json(reports) | {"upload": uploads}))
    else:
        print("\n\n".join(filter(None, [repr(result), "\n".join(gate.verdicts(reports)), "\n".join(uploads)])))
    if hint and len(passed) == len(reports):
        print(hint, file=sys.stderr)
    raise typer.Exit(0 if len(passed) == len(reports) else 1)


@contextmanager
def _on_all_ranks(model: ModelReference, runtime: Runtime) -> Iterator[Model]:
    """Open the model. Under torchrun, the model carries this process's rank to the function that it is given to."""
    with torchrun.joined(runtime) as joined, opened(model, None, joined) as shared:
        yield shared


def _require_replaceable(out: Path, model: str | None, *inputs: str | Path | None) -> None:
    from workbench.text.documents import without_label

    path = as_path(out)
    require_writable(path)
    if any(path.resolve() == as_path(without_label(given)).resolve() for given in inputs if given):
        raise WorkbenchError(f"--out {out} is the input file. Give another name.")
    in_model = model and path.parent.resolve() in [folder.resolve() for folder in local_folders(model)]
    if path.exists() and (in_model or path.suffix in (".safetensors", ".gguf")):
        raise WorkbenchError(f"--out {out} would replace a file of a model. Give another name.")


# fmt: off
@app.command(cls=o.Command)
def run(
    model: o.Model, out: o.OutFolder, budget: o.Budgets = None, max_kl: o.MaxKl = None,
    recipe: Annotated[str | None, typer.Option(help="In place of a search: a recipe, a config or a preset.")] = None,
    fail_above: o.FailAbove = None, repo_id: o.RepoId = None, base_model: o.BaseModel = None,
    gpu_memory: o.GpuMemory = None, context: o.Context = None,
    objective: o.Objective = None, embedding: o.Embedding = False,
    text: o.Text = None, samples: o.Samples = None, seq_len: o.SeqLen = None, own_samples: o.OwnSamples = None,
    target: o.Targets = None, bits: o.Bits = None, group_sizes: o.GroupSizes = None, rounding: o.Rounding = None,
    trials: o.Trials = None, pin: o.Pins = None, no_fuse: o.NoFuse = False,
    tensor_parallel: o.TensorParallel = None, capability: o.Capability = None, runtime: o.OnlyIn = None,
    head: o.Head = None, act_bits: o.ActBits = None, gguf_base: o.GgufBase = None,
    llama_cpp: o.LlamaCpp = None, split_size: o.SplitSize = None,
    eval_text: o.EvalText = None, tasks: o.Tasks = None, task_limit: o.TaskLimit = None, max_memory: o.MaxMemory = None,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """Analyze, search, quantize, evaluate and write the model card."""
    options, gate = o.as_arguments(locals(), "fail_above"), Gate(fail_above)
    torchrun.require_alone("run")
    result = wb.run(**options)
    print(f"Everything that was written is in {out}", file=sys.stderr)
    command = shlex.join(["workbench", "publish", str(out), "--repo-id", repo_id or "OWNER/NAME"])
    hint = f"To lay it out for the Hub, with any GGUFs in one repository: {command}"
    if isinstance(result, wb.Family):
        _judge(result, result.reports, gate, as_json, {name: result.repo_id_of(name) for name in result.reports}, hint)
    else:
        _judge(result, {_SINGLE: result}, gate, as_json, {_SINGLE: repo_id}, hint)


@app.command(cls=o.Command)
def inspect(
    model: o.Model, budget: o.Budgets = None, target: o.Target = None, bits: o.Bits = None,
    tensor_parallel: o.TensorParallel = None, capability: o.Capability = None, runtime: o.OnlyIn = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Of one card, such as 24GB: gives a weight budget.")] = None,
    context: o.Context = None, samples: o.Samples = None, seq_len: o.SeqLen = None,
    gguf_base: o.GgufBase = None, llama_cpp: o.LlamaCpp = None, max_memory: o.MaxMemory = None,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """List layers, fused groups, reachable sizes and what `run` would do, from headers alone."""
    _show(wb.inspect(**o.as_arguments(locals(), "seed")), as_json)


@app.command(cls=o.Command)
def analyze(
    model: o.Model, out: o.OutFile, text: o.Text = None, samples: o.Samples = None, seq_len: o.SeqLen = None,
    own_samples: o.OwnSamples = None, bits: o.Bits = None, group_sizes: o.GroupSizes = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Measure again.")] = False,
    data_free: Annotated[bool, typer.Option("--data-free", help="Estimate from the weights alone.")] = False,
    max_memory: o.MaxMemory = None,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """Measure each layer's sensitivity."""
    options = o.as_arguments(locals(), "model", "out", "no_cache")
    _require_replaceable(out, model, *text or ())
    with _on_all_ranks(ModelReference(model), Runtime.of(device, max_memory, trust_remote_code)) as shared:
        result = wb.analyze(shared, cache=not no_cache, **options)
    if shared.runtime.ranks.first:
        result.save(out)
        print(result.to_frame().to_json(orient="records", indent=2) if as_json else repr(result))


@app.command(cls=o.Command)
def search(
    file: o.SensitivityFile, out: o.OutFile, budget: o.Budget = None, max_kl: o.MaxKl = None,
    gpu_memory: o.GpuMemory = None, context: o.Context = None,
    objective: o.Objective = None, embedding: o.Embedding = False,
    target: o.Target = None, bits: o.Bits = None, group_sizes: o.GroupSizes = None, rounding: o.Rounding = None,
    trials: o.Trials = None, pin: o.Pins = None, no_fuse: o.NoFuse = False,
    tensor_parallel: o.TensorParallel = None, capability: o.Capability = None, runtime: o.OnlyIn = None,
    head: o.Head = None, act_bits: o.ActBits = None, gguf_base: o.GgufBase = None, llama_cpp: o.LlamaCpp = None,
    start: Annotated[str | None, typer.Option(help="A recipe, config or GGUF to compare with and try.")] = None,
    frontier: Annotated[bool, typer.Option("--frontier", help="Study all sizes, then take --budget's.")] = False,
    max_read: Annotated[str | None, typer.Option(help="Study KL against bytes read per token, and take this.")] = None,
    storage: o.Storage = None, model: o.ModelOption = None, max_memory: o.MaxMemory = None,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """Spend a size budget, and save the recipe."""
    options = o.as_arguments(locals(), "file", "out", "budget", "frontier", "max_read")
    _require_replaceable(out, model, file, start, gguf_base)
    aims = options.keys() & {"max_kl", "start", "gpu_memory", "context", "objective"}
    if (frontier or max_read) and (aims or not (budget or max_read)):
        raise WorkbenchError(
            "--frontier takes --budget or --max-read, and none of --max-kl, --start, --gpu-memory and --objective."
        )
    sensitivity = wb.Sensitivity.load(file)
    settings = Runtime.of(device, max_memory, trust_remote_code, llama_cpp)
    with _on_all_ranks(sensitivity.reference(model), settings) as shared:
        ranks = shared.runtime.ranks
        if storage and ranks.size > 1:
            from workbench.searching.studies import open_storage

            with ranks.in_turn():  # The first creates a database's tables.
                open_storage(storage)
        options |= {"model": shared, "storage": storage or (out.with_suffix(".study.log") if ranks.size > 1 else None)}
        if max_read:
            from workbench.searching.frontier import read_limit

            plain = wb.search(sensitivity, budget or "100%", **options | {"trials": 0})
            read_limit(plain.space, max_read)  # Before the long work.
            result = wb.frontier(sensitivity, against="read", budget=budget, **options)
        elif frontier:
            wb.search(sensitivity, budget, **options | {"trials": 0})  # Refuses a bad budget before the long work.
            result = wb.frontier(sensitivity, **options)
        else:
            result = wb.search(sensitivity, budget, **options)
    if ranks.first:
        (result.recipe(max_read or budget) if frontier or max_read else result.recipe).save(out)
        _show(result, as_json)


@app.command(cls=o.Command)
def export(
    recipe: Annotated[str, typer.Argument(help="A recipe, another tool's config, or a preset.")],
    out: o.OutFile, target: o.Target = None, model: o.ModelOption = None,
    no_fuse: o.NoFuse = False, tensor_parallel: o.TensorParallel = None, capability: o.Capability = None,
    runtime: o.OnlyIn = None,
    repair: o.Repair = False, sensitivity: o.Sensitivities = None,
    device: o.Device = "auto", seed: o.Seed = None, as_json: o.Json = False,
) -> None:
    """Write a recipe as a target's own config, converting it if it was made for another. gguf also gets an imatrix."""
    from workbench.writer.export import analysis_to_export, write_export

    _require_replaceable(out, model, recipe, sensitivity)
    loaded = wb.Recipe.load(recipe).changed(
        target=target, fuse=False if no_fuse else None, tensor_parallel=tensor_parallel, capability=capability,
        runtime=runtime,
    )
    config, analysis = loaded.export(model=model, repair=repair), analysis_to_export(loaded, sensitivity)
    facts = {"path": str(out)} | write_export(as_path(out), target_named(loaded.target), config, analysis)
    files = " and ".join(facts[key] for key in ("path", "imatrix") if key in facts)
    print(json.dumps(facts) if as_json else f"Wrote {files}\n{facts.get('usage', '')}".rstrip())


@app.command(cls=o.Command)
def quantize(
    model: o.Model, out: o.OutFolder,
    recipe: Annotated[str, typer.Option(help="A recipe, another tool's config, or w4a16, w8a16, w4a16_mixed.")],
    target: o.Target = None, rounding: o.Rounding = None, no_fuse: o.NoFuse = False,
    tensor_parallel: o.TensorParallel = None, capability: o.Capability = None, runtime: o.OnlyIn = None,
    repair: o.Repair = False, sensitivity: o.Sensitivities = None, gguf_base: o.GgufBase = None,
    llama_cpp: o.LlamaCpp = None, split_size: o.SplitSize = None,
    text: o.Text = None, samples: o.Samples = None, seq_len: o.SeqLen = None, own_samples: o.OwnSamples = None,
    max_memory: o.MaxMemory = None,
    drop_shards: Annotated[bool, typer.Option("--drop-shards", help="Fetch a Hub model a shard at a time.")] = False,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """Write a checkpoint."""
    options = o.as_arguments(locals(), "model")
    settings = Runtime.of(device, max_memory, trust_remote_code, llama_cpp, split_size)
    with _on_all_ranks(ModelReference(model), settings) as shared:
        result = wb.quantize(shared, **options)
    if shared.runtime.ranks.first:
        _show(result, as_json)


@app.command(cls=o.Command)
def check(
    path: Annotated[str, typer.Argument(help="A recipe, a config, a checkpoint folder or a GGUF file.")],
    model: o.ModelOption = None, tensor_parallel: o.TensorParallel = None, capability: o.Capability = None,
    runtime: o.OnlyIn = None,
    device: o.Device = "auto", seed: o.Seed = None, as_json: o.Json = False,
) -> None:
    """List what will fail in the target's runtime. Exits with 1 if anything will."""
    result = wb.check(path, model=model, tensor_parallel=tensor_parallel, capability=capability, runtime=runtime)
    _show(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@app.command(cls=o.Command)
def evaluate(
    model: o.Model, checkpoint: Annotated[str, typer.Argument(help="A quantized folder, a GGUF file or a Hub id.")],
    text: o.EvalText = None, samples: o.Samples = None, seq_len: o.SeqLen = None,
    no_baselines: Annotated[bool, typer.Option("--no-baselines", help="Measure the checkpoint alone.")] = False,
    tasks: o.Tasks = None, task_limit: o.TaskLimit = None, sensitivity: o.Sensitivities = None,
    out: Annotated[Path | None, typer.Option(help="Save the report here.")] = None, max_memory: o.MaxMemory = None,
    fail_above: o.FailAbove = None,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """Measure a checkpoint on held-out text, beside baselines."""
    options, gate = o.as_arguments(locals(), "out", "no_baselines", "fail_above"), Gate(fail_above)
    torchrun.require_alone("evaluate")
    if out:
        _require_replaceable(out, model, *text or ())
    report = wb.evaluate(baselines=not no_baselines, **options)
    if out:
        report.save(out)
    _judge(report, {_SINGLE: report}, gate, as_json, {})


@app.command(cls=o.Command)
def compare(
    model: o.Model,
    checkpoints: Annotated[list[str], typer.Argument(help="Folders, GGUF files or Hub ids, each as [NAME=]PLACE.")],
    text: o.EvalText = None, samples: o.Samples = None, seq_len: o.SeqLen = None,
    prompt: Annotated[list[str] | None, typer.Option(help="For the sample generations; repeats.")] = None,
    out: Annotated[list[Path] | None, typer.Option(help="Save as .json, or as a page as .html; repeats.")] = None,
    include_private: o.IncludePrivate = False, max_memory: o.MaxMemory = None,
    device: o.Device = "auto", seed: o.Seed = None, trust_remote_code: o.Trust = False, as_json: o.Json = False,
) -> None:
    """Rank anyone's checkpoints of one model on the same tokens."""
    options = o.as_arguments(locals(), "out", "include_private")
    torchrun.require_alone("compare")
    for path in out or ():
        _require_replaceable(path, model, *text or ())
        places = (as_path(own.rpartition("=")[2]).resolve() for own in checkpoints)
        if path.exists() and any(as_path(path).resolve().is_relative_to(place) for place in places):
            raise WorkbenchError(f"--out {path} would replace a file of a checkpoint. Give another name.")
    comparison = wb.compare(**options)
    for path in out or ():
        comparison.save(path, include_private=include_private)
    _show(comparison, as_json)


@app.command(cls=o.Command)
def card(
    report: Annotated[Path, typer.Argument(help="A report, or the folder of a `run`.")],
    base_model: o.BaseModel = None, repo_id: o.RepoId = None,
    comparison: o.Compared = None, include_private: o.IncludePrivate = False,
    device: o.Device = "auto", seed: o.Seed = None, as_json: o.Json = False,
) -> None:
    """Write the model card and its images into the checkpoint's folder."""
    _show(wb.model_card(**o.as_arguments(locals(), "device", "seed")), as_json)


@app.command(cls=o.Command)
def publish(
    result: Annotated[Path, typer.Argument(metavar="OUT", help="The folder of a `run`, or a report.")],
    repo_id: Annotated[str, typer.Option(help="As owner/name. Members that are no GGUFs add their names to it.")],
    upload: Annotated[bool, typer.Option("--upload", help="Upload the listed files, or resume that.")] = False,
    private: Annotated[bool, typer.Option("--private/--public", help="For a repository that is new.")] = True,
    base_model: o.BaseModel = None, comparison: o.Compared = None, include_private: o.IncludePrivate = False,
    device: o.Device = "auto", seed: o.Seed = None, as_json: o.Json = False,
) -> None:
    """Lay a run out as repositories of the Hub, and list what would go up."""
    _show(wb.publish(**o.as_arguments(locals(), "device", "seed")), as_json)
# fmt: on


def main() -> None:
    # Large tensors come and go all the time, and faulting them in by 4 kB pages takes a seventh of a CPU run.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.set_threshold(50_000)  # The headers of a large model are a million small objects, none of them garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has ± or a path's accents.
        sys.stdout.reconfigure(errors="backslashreplace")
    usual = warnings.formatwarning

    def as_note(message: Warning | str, category: type[Warning], *place: Any) -> str:
        return f"note: {message}\n" if category is WorkbenchWarning else usual(message, category, *place)

    warnings.formatwarning = as_note  # type: ignore[assignment]
    try:
        with explaining_full_disk():
            app(prog_name="workbench")
    except (WorkbenchError, OSError) as error:
        sys.exit(f"error: {error}")
