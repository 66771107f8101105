"""Run in .venv-modelopt: `modelopt_loader.py IN OUT` stores ModelOpt's NVFP4 tensors for each matrix of IN."""

import sys

from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

tensors = {}
for name, weight in load_file(sys.argv[1]).items():
    quantized, block_scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    tensors[f"{name}.weight"] = quantized._quantized_data
    tensors[f"{name}.weight_scale"], tensors[f"{name}.weight_scale_2"] = block_scales, global_scale
save_file(tensors, sys.argv[2])
