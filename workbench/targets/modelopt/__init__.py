"""NVIDIA ModelOpt's NVFP4 and FP8 format, for vLLM and TensorRT-LLM."""
