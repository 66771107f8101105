"""The options that several public functions share, each described once and added to their docstrings."""

import inspect
import re
import textwrap

from workbench.util.options import Function, checking_options

SHARED_OPTIONS = {
    "model": "A folder or a Hub id (`owner/name`, `owner/name@revision`) of a model or of a PEFT adapter, or a "
    "transformers or PEFT model in memory, which is only read.",
    "tokenizer": "A tokenizer or processor, or its folder or Hub id, in place of the model's own. It is used "
    "wherever text is read or a checkpoint is written.",
    "sensitivity": "The result of `analyze`, or its file.",
    "text": "Calibration text: files, folders, Hub data sets, strings, rows or conversations, or a mapping from the "
    "name of each domain to those or to (those, weight). By default the model writes its own.",
    "samples": "Windows of calibration text. More are set aside for the search and the evaluation. By default as many "
    "as the widest layer needs and the device affords: from 32 on a CPU, 128 on a GPU and 512 on a large one.",
    "own_samples": "Windows of the model's own text that gptq gets beside your `text`; 0 for none. By default some are "
    "added if your text is short or narrow, unless you give `samples`.",
    "seq_len": "Tokens per window.",
    "budget": 'A size: bytes (127300000, "128MB", "14.5GiB"), a share of the 16-bit size ("30%"), or bits per weight '
    '("5.3bpw").',
    "max_kl": "In place of a budget: find the smallest recipe whose KL stays under this many nats per token.",
    "gpu_memory": 'In place of a budget: the memory of one card, such as "24GB", to share between the weights and the '
    "KV cache. Blocks whose cache costs little KL get it in FP8.",
    "context": "With `gpu_memory`, the tokens that the KV cache must hold. By default 8192.",
    "target": 'The format: "autoround", "compressed-tensors", "mlx", "modelopt" or "gguf".',
    "bits": 'The widths to choose from, or "all" for every scheme that the runtime loads. By default 4, 8 and 16; '
    "for mlx and gguf, from 3.",
    "group_sizes": "The numbers of weights that may share a scale; -1 is a whole row. By default 32, 64 and 128, or "
    "with all schemes all that the target has.",
    "rounding": '"rtn", "weighted" or "gptq". By default gptq.',
    "trials": "The number of measured trials in the study, those of an earlier search included. By default they "
    "stop when no gain is in sight, or at 24. With 0 the model is not run.",
    "objective": 'What the trials minimise: "mean" KL, that of the "worst-domain", its "p99" over tokens, or a '
    "function that takes the quantized transformers model and returns a number.",
    "sampler": "An Optuna sampler for the trials that follow the planned ones. By default TPE.",
    "pins": 'Fixed widths by pattern, such as {"layers.0": 8}. Where patterns overlap, the later wins.',
    "fuse": "False lets q, k and v, and gate and up, have different schemes, which vLLM cannot load.",
    "tensor_parallel": "The number of GPUs that the model will be split across.",
    "capability": 'The compute capability of the oldest GPU to serve with vLLM, such as 8.9 or "sm_90". By default a '
    "checkpoint must load on all from 8.0 to 10.0.",
    "runtime": '"transformers" or "vllm", for a checkpoint that has to be right in that runtime alone. By default no '
    "runtime of the target may run it wrongly.",
    "head": "Also search an untied `lm_head`.",
    "embedding": "Also search the embedding and the head, untying them where the runtime needs that.",
    "act_bits": "4 also rounds the inputs of NVFP4 layers, and 8 those of all layers; 16 leaves all inputs alone.",
    "gguf_base": "For the gguf target, a 16-bit GGUF of the model from llama.cpp's converter, as the template. "
    "Needed for a family or a tokenizer that we do not know.",
    "storage": "A `.db` or `.log` file, a database URL or an Optuna storage. The same search resumes its study.",
    "repair": "Give the members of a fused module that disagree the widest of their schemes, instead of refusing.",
    "tasks": "lm-eval task names or YAML files, on which source and checkpoint are scored.",
    "task_limit": "The most examples per task.",
    "base_model": "The source's Hub id, for the card, if the source was not read from the Hub.",
    "repo_id": "Where you will publish, for the card's examples and links. A family's members add their names to it.",
    "include_private": "Also show passages of your text, your prompts, and the names of local files and folders.",
    "max_memory": 'Bytes, or a size such as "24GB". A model that needs more is run a block at a time. By default, '
    "what is free on the device.",
    "device": '"auto", "cuda", "cuda:N", "mps" or "cpu".',
    "seed": "Seeds the choice of text and the sampler.",
    "trust_remote_code": "Allow running code that the model ships.",
    "ax": "The Axes to draw on. By default a new figure is made.",
    "theme": '"light" or "dark". By default it follows the background of the axes.',
}


def with_shared_options(function: Function) -> Function:
    """Check the types of its options, and complete its `Args:` section with the shared ones that it lacks."""
    function = checking_options(function)
    before, heading, rest = inspect.cleandoc(function.__doc__ or "").partition("Args:\n")
    if not heading:  # Python was told to drop docstrings.
        return function
    section, _, after = f"\n{rest}".partition("\n\n")
    own = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE))
    entries = (
        textwrap.fill(" ".join(f"{name}: {text}".split()), 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name in inspect.signature(function).parameters
        if (text := own.get(name) or SHARED_OPTIONS.get(name))
    )
    function.__doc__ = before + heading + "\n".join(entries) + "\n\n" + after
    return function
