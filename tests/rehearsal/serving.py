"""Loading a checkpoint as vLLM's workers do, and running it."""

import gc
from pathlib import Path
from unittest import mock

import torch

from tests.rehearsal.ranks import Waiting, become_rank


def load(folder, size, rank, draft=False, options=""):
    """`draft`: the multi-token predictor in place of the model. `options` are those of a `vllm serve` line."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader import get_model

    become_rank(size, rank)
    rotary_embedding._ROPE_DICT.clear()
    config = EngineArgs(
        model=str(folder),
        tensor_parallel_size=size,
        distributed_executor_backend="mp" if size > 1 else "uni",
        skip_tokenizer_init=True,
        trust_remote_code=any(Path(folder).glob("configuration_*.py")),  # Only our own tests write these.
        enforce_eager=True,
        max_model_len=64,
        compilation_config={"custom_ops": ["none"]},
        use_tqdm_on_load=False,
        **cache_arguments(options),
        speculative_config={"method": "mtp", "num_speculative_tokens": 1} if draft else None,
    ).create_engine_config()
    with set_current_vllm_config(config), mock.patch.object(gc, "collect"), mock.patch("torch.empty", poisoned):
        model_config = config.speculative_config.draft_model_config if draft else None
        return config, get_model(vllm_config=config, model_config=model_config)


def cache_arguments(options):
    """As vLLM's own parser reads them."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if not options:
        return {}
    parsed = vars(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(options.split()))
    return {name: parsed[name] for name in ("kv_cache_dtype", "kv_cache_dtype_skip_layers")}


def poisoned(*shape, _empty=torch.empty, **options):
    """vLLM does not check that a quantized model's parameters were all loaded, so NaN stands for stale memory."""
    tensor = _empty(*shape, **options)
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor.zero_()


def logits_of(ranks, tokens):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    results = []
    while True:
        waiting = []
        for rank, (config, model) in enumerate(ranks):
            become_rank(len(ranks), rank, results)
            try:
                with set_current_vllm_config(config), set_forward_context(None, config, num_tokens=len(tokens)):
                    logits = model.compute_logits(model(tokens, torch.arange(len(tokens)), None))
            except Waiting as reached:
                waiting.append(reached.args)
        if not waiting:
            return logits.float()
        results.append(waiting[0][1]([tensor for tensor, _ in waiting]))
