"""Every causal and vision-language model type that transformers builds small, judged by the real loaders."""
