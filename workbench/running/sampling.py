"""The model writes its own calibration text, so that nothing is downloaded or licensed."""

import inspect
from typing import Any

import numpy as np
import torch

from workbench.console import progress
from workbench.errors import WorkbenchError
from workbench.ranks import ALONE, Ranks
from workbench.running.runner import Runner
from workbench.text.prompts import prompts
from workbench.text.windows import Windows

_ROWS = 32


@torch.no_grad()
def own_text(runner: Runner, tokenizer: Any, count: int, length: int, seed: int, ranks: Ranks = ALONE) -> Windows:
    """Sample at temperature 1, which is the distribution under which KL is defined."""
    if runner.streamed:
        raise WorkbenchError(
            f"{runner.layout.name} does not fit in memory whole, and writing its own text would read every weight "
            "for each token. Pass --text, or raise --max-memory."
        )
    openings = prompts(tokenizer, count, seed)
    forced = torch.full((count, length), -1, device="cpu")
    for row, (_, tokens) in zip(forced, openings, strict=True):
        kept = tokens[: max(1, length // 2)]
        row[: len(kept)] = torch.tensor(kept, device="cpu")
    # Drawn on the CPU beforehand, so that the text depends on neither device nor batch size.
    draws = torch.rand(count, length, generator=torch.Generator().manual_seed(seed), device="cpu")
    own = ranks.share(list(zip(forced.split(_ROWS), draws.split(_ROWS), strict=True)))
    model, written = runner.whole(), b""
    with progress("Writing text", sum(rows.numel() for rows, _ in own), "token") as bar:
        for rows, chances in own:
            written += _complete(model, rows.to(runner.device), chances.to(runner.device), bar).cpu().numpy().tobytes()
    gathered = np.frombuffer(b"".join(ranks.exchange(written)), np.int64).reshape(count, length)
    return Windows(gathered.astype(np.int32), tuple(domain for domain, _ in openings))


def _complete(model: Any, tokens: torch.Tensor, chances: torch.Tensor, bar: Any) -> torch.Tensor:
    """Fill the places that hold -1. All rows move in step, so none needs padding."""
    # Newer transformers renamed this argument.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    memory = None
    for position in range(1, tokens.shape[1]):
        output = model(input_ids=tokens[:, position - 1 : position], use_cache=True, **{keyword: memory})
        memory = getattr(output, keyword)
        cumulative = output.logits[:, -1].float().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(cumulative, chances[:, position, None] * cumulative[:, -1:])[:, 0]
        drawn = drawn.clamp_(max=cumulative.shape[1] - 1)
        tokens[:, position] = torch.where(tokens[:, position] < 0, drawn, tokens[:, position])
        bar.update(len(tokens))
    return tokens
