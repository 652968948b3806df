"""The platform that vLLM would have chosen, with castiron as its compiler."""

import pkgutil
from typing import Any

from vllm.platforms import builtin_platform_plugins

from castiron.errors import SetupError

_COMPILER = "castiron.vllm_plugin.compiler.CastironCompiler"
_CHOSEN = builtin_platform_plugins["cuda"]() or builtin_platform_plugins["cpu"]()
if _CHOSEN is None:
    raise SetupError("CASTIRON_VLLM is set, but vLLM found no NVIDIA GPU and wasn't built for CPUs. Unset it.")
_Platform: Any = pkgutil.resolve_name(_CHOSEN)


class CastironPlatform(_Platform):
    @classmethod
    def get_compile_backend(cls) -> str:
        return _COMPILER

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        super().apply_config_platform_defaults(vllm_config)
        config = vllm_config.compilation_config
        # Or else vLLM keeps its own kernels for norms and activations, and nothing can be fused with those.
        is_compiled = config.mode or (config.mode is None and vllm_config.optimization_level)
        if is_compiled and config.backend in (_COMPILER, "castiron") and not {"all", "none"} & set(config.custom_ops):
            config.custom_ops.append("none")

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        config = vllm_config.compilation_config
        is_ours = config.backend == _COMPILER
        super().check_and_update_config(vllm_config)  # on a CPU, it gives up piecewise compilation
        if is_ours and config.mode in (CompilationMode.STOCK_TORCH_COMPILE, CompilationMode.DYNAMO_TRACE_ONCE):
            config.backend = "castiron"
