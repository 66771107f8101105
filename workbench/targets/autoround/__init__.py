"""AutoRound's `auto_round:auto_gptq` format, within what both transformers and vLLM accept."""
