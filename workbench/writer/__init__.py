"""The quantization core: safetensors in, safetensors out."""
