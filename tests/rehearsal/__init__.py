"""Load checkpoints in vLLM's own Python code on a pretended NVIDIA GPU, and run one forward pass on the CPU.

Real: config parsing, each layer's quantization method, the choice of kernel, `create_weights`, `load_weights`,
`process_weights_after_loading`, and the model's `forward`. Stand-ins in plain torch: the compiled kernels, attention
and the collectives. They state what we believe each kernel expects.

This package runs in .venv-vllm and imports nothing of ours. tests/support/vllm_loader.py calls it.
"""
