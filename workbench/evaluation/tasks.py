"""Benchmark tasks through lm-eval, an optional extra."""

import copy
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from workbench.errors import WorkbenchError, explaining_full_disk, first_line
from workbench.model.runner import Runner
from workbench.targets.weights import Weights
from workbench.util.files import as_path

# Tasks allow a few hundred tokens for an answer, or score it right after the prompt. Reasoning would displace it.
_WITHOUT_REASONING = {"enable_thinking": False, "thinking": False}


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Restore the process's generators, which lm-eval and some of its tasks seed."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = "mps" if torch.backends.mps.is_available() else "cuda"
    try:
        with torch.random.fork_rng(range(getattr(torch, accelerator).device_count()), device_type=accelerator):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def require_task_limit(tasks: Sequence[str], limit: int | None) -> None:
    if limit is not None and (limit < 1 or not tasks):
        raise WorkbenchError(f"--task-limit is {limit}. Give 1 or more together with --tasks, or leave it out.")


def has_chat_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


class Tasks:
    @_keeping_random_states()
    def __init__(self, names: Sequence[str], limit: int | None, seed: int) -> None:
        """Each name is one of lm-eval's tasks, or a task's YAML file. Mistakes are found here, before any work."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise WorkbenchError('--tasks needs lm-eval. Install the extra: pip install ".[tasks]".') from None
        files = {name: as_path(name) for name in names if name.endswith((".yaml", ".yml"))}
        if missing := [name for name, path in files.items() if not path.is_file()]:
            raise WorkbenchError(f"There is no task file {missing[0]}. Check the path.")
        self._manager = TaskManager(include_defaults=len(files) < len(names))
        if unknown := [name for name in names if name not in files and name not in self._manager.all_tasks]:
            raise WorkbenchError(f"lm-eval has no task {unknown[0]!r}. `lm-eval ls tasks` lists them.")
        self._names, self._limit, self._seed = [str(files.get(name, name)) for name in names], limit, seed
        # By the index first, since loading such a task already tries to run code.
        unsafe = [task for name in names for task in self._running_code(name)]
        if unsafe := unsafe or [name for name, task in self._loaded().items() if getattr(task, "UNSAFE_CODE", False)]:
            raise WorkbenchError(
                f"The task {unsafe[0]} runs code that the model writes, which we never do. "
                "Leave it out, and run it with lm-eval in a sandbox."
            )

    def _running_code(self, name: str) -> Iterator[str]:
        """Yield those that run code among the tasks that a name stands for, which may be a group's or a tag's."""
        if entry := self._manager.task_index.get(name):
            config = entry.cfg or {}
            if config.get("unsafe_code"):
                yield name
            members = config["task"] if isinstance(config.get("task"), list) else () if config else entry.tags
            for member in sorted(member for member in members if isinstance(member, str) and member != name):
                yield from self._running_code(member)

    def _loaded(self) -> dict[str, Any]:
        """This fetches their data, so one that is out of reach shows now."""
        try:
            with explaining_full_disk("the tasks' data"):
                return self._manager.load(list(self._names))["tasks"]
        except WorkbenchError:
            raise
        except Exception as error:  # Each task's code and data set fail in their own way.
            raise WorkbenchError(
                f"lm-eval cannot load {', '.join(self._names)} ({first_line(error)}). "
                "Check each task's file and that its data can be fetched, or leave it out."
            ) from error

    @_keeping_random_states()
    def compare(self, runner: Runner, tokenizer: Any, written: Weights) -> dict[str, dict[str, dict[str, float]]]:
        """Return the scores of source and checkpoint, by task and metric. A chat model is asked in its template."""
        import lm_eval
        from lm_eval.models.huggingface import HFLM

        in_chat = has_chat_template(tokenizer)
        tokenizer = copy.deepcopy(tokenizer)  # lm-eval gives it a token for padding.
        # A template writes its own first token, where it wants one.
        options = {"add_bos_token": False, "chat_template_args": _WITHOUT_REASONING} if in_chat else {}
        scores: dict[str, dict[str, dict[str, float]]] = {}
        for side, weights in (("source", Weights(runner.reader, runner.device)), ("checkpoint", written)):
            with runner.using(weights):
                output = lm_eval.simple_evaluate(
                    model=HFLM(
                        pretrained=runner.whole(), tokenizer=tokenizer, backend="causal", batch_size=4, **options
                    ),
                    tasks=list(self._names),
                    task_manager=self._manager,
                    limit=self._limit,
                    log_samples=False,
                    apply_chat_template=in_chat,
                    fewshot_random_seed=self._seed,
                )
            for task, metrics in output["results"].items():
                for metric, value in metrics.items():
                    if "," in metric and isinstance(value, int | float):
                        if not math.isfinite(value) and "stderr" in metric:  # One example has no spread.
                            continue
                        if not math.isfinite(value):
                            raise WorkbenchError(f"The {side}'s {metric} on {task} is {value}. Leave that task out.")
                        scores.setdefault(task, {}).setdefault(metric.removesuffix(",none"), {})[side] = float(value)
        return {task: {metric: v for metric, v in own.items() if len(v) == 2} for task, own in scores.items()}
