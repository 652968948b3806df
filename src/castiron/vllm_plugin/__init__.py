"""Makes castiron vLLM's compiler, if CASTIRON_VLLM=1. vLLM loads this module whenever both are installed."""

import os


def platform() -> str | None:
    """The entry point. vLLM allows one active platform plugin, so this one waits to be asked for."""
    if os.environ.get("CASTIRON_VLLM", "0") in ("", "0"):
        return None
    os.environ.setdefault("VLLM_USE_MEGA_AOT_ARTIFACT", "0")  # that format can only hold Inductor's code
    return f"{__name__}.platform.CastironPlatform"
