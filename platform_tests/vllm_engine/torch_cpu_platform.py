"""vLLM's CPU platform, made to run from the official wheel. It is for tests alone, and computes no part of an MoE."""

import gc

import torch
import torch_cpu_ops
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
_LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # on x86, vLLM's runner needs Triton

    @classmethod
    def import_kernels(cls):
        """The wheel's are for CUDA."""


def prepare_vllm():
    from vllm import _cpu_ops
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
    from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo

    for name in filter(lambda name: "cpu" in name, dir(torch_cpu_ops)):
        assert hasattr(_cpu_ops, name), name
        setattr(_cpu_ops, name, getattr(torch_cpu_ops, name))
    # The loader for a rank whose share cuts through AWQ's groups asks for a GPU, and needs none.
    AutoAWQConfig.get_min_capability = lambda: -1
    # An engine collects several times as it starts and stops, which takes far longer than a tiny model's whole run.
    gc.collect = lambda generation=2: 0
    # vLLM would start a process, and import itself again, to look at each model's class.
    _LazyRegisteredModel.inspect_model_cls = lambda self: _ModelInfo.from_model_cls(self.load_model_cls())
