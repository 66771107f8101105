"""A machine that vLLM takes for one with NVIDIA GPUs. None of its compiled code is loaded."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch

from tests.rehearsal.kernels import install_kernels

SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Else it opens a socket to learn its own address.
    "HF_HUB_OFFLINE": "1",
    "VLLM_CONFIGURE_LOGGING": "0",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Empty stand-ins for packages that vLLM imports, and that take no part in loading a model."""

    packages = ("xgrammar", "anthropic", "cv2", "numba", "torchvision")
    packages += ("vllm.vllm_flash_attn", "humming.ops", "humming.jit")
    packages += ("vllm.compilation.passes.pass_manager", "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar")

    def find_spec(self, name, *_):
        if f"{name}.".startswith(tuple(f"{package}." for package in self.packages)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else mock.MagicMock()

        module.__getattr__ = attribute


def pretend_gpu(capability):
    """`capability` is 80 for 8.0. vLLM reads it while it is imported, so a process can pretend only once."""
    os.environ.update(SETTINGS)

    from transformers.utils import import_utils

    import_utils.is_torchvision_available()  # Remembered, so that transformers does not take the stand-in for real.
    sys.meta_path.insert(0, Absent())
    for name in ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._qutlass_C"):
        sys.modules[name] = types.ModuleType(name)
    major, minor = divmod(capability, 10)
    device = types.SimpleNamespace(sm_version=capability, sm_major=major, sm_minor=minor, is_ppu=False)
    sys.modules["humming.device"] = mock.MagicMock(current_device=device, DeviceInfo=lambda *_: device)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.device = lambda *_: contextlib.nullcontext()
    torch.cuda.set_stream = lambda _: None
    torch.cuda.current_stream = torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.cuda.set_stream = lambda _: None
    for name in ("empty_cache", "max_memory_allocated", "current_device_index"):
        setattr(torch.accelerator, name, lambda *_: 0)

    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability, Platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    def always(value):
        return classmethod(lambda *_, **__: value)

    class Pretended(CudaPlatformBase):
        device_type, dispatch_key = "cpu", "CPU"
        get_device_capability = always(DeviceCapability(major, minor))
        get_device_name = always("Pretended GPU")
        get_device_total_memory = always(80 * 2**30)
        get_cuda_runtime_major = always(13)
        device_count = always(8)
        num_compute_units = always(128)
        is_pin_memory_available = is_integrated_gpu = support_deep_gemm = always(False)
        get_vit_attn_backend = always(Backend.TORCH_SDPA)
        get_default_ir_op_priority = Platform.get_default_ir_op_priority

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
            if attn_selector_config.use_sparse:
                return Backend.FLASHMLA_SPARSE.get_path()
            return (Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN).get_path()

    vllm.platforms.current_platform = Pretended()
    install_kernels(capability)
    if capability < 89:  # There an FP8 cache needs FlashInfer, which is absent. Triton's backend stands in for it.
        from vllm.v1.attention.backends import triton_attn

        triton_attn.current_platform = mock.Mock(wraps=Pretended(), has_device_capability=lambda *_: True)
