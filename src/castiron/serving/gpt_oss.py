"""Loads a gpt-oss checkpoint into a transformers model whose experts stay in MXFP4."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from castiron.errors import CastironError, SetupError
from castiron.ir.grouped import BLOCK
from castiron.serving.experts import mxfp4_experts

_NAMES = [f"{matmul}_proj_{part}" for matmul in ("gate_up", "down") for part in ("blocks", "scales", "bias")]


def column_major(scales: Tensor) -> Tensor:
    """The same scales with adjacent output columns contiguous in memory, which is how kernels read them."""
    return scales.mT.contiguous().mT


class Mxfp4Experts(nn.Module):
    """Stands in for transformers' GptOssExperts. Its tensors have the names and shapes that checkpoints use."""

    def __init__(self, tensors: Mapping[str, Tensor], alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit
        for name in _NAMES:
            self.register_parameter(name, nn.Parameter(tensors[name], requires_grad=False))

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        own = [getattr(self, name) for name in (*_NAMES, "alpha", "limit")]
        return mxfp4_experts(hidden_states, router_indices, routing_weights, *own)


def load_gpt_oss(
    checkpoint: str | os.PathLike[str],
    *,
    into: nn.Module | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A transformers gpt-oss model for inference, whose experts are `mxfp4_experts`.

    `checkpoint` is a folder in the published MXFP4 layout. The model is new, on `device` (the CPU by default) and in
    `dtype` (bfloat16). Or it is `into`, of which only the experts are replaced.
    """
    folder = Path(checkpoint)
    if into is not None and (device is not None or dtype is not None):
        raise TypeError("With into=, the experts take the model's own device and dtype, so leave those two out.")
    with ExitStack() as stack:
        read = _reader(folder, stack)
        if into is not None:
            return _switch(into, read)
        model = _empty_model(folder)
        device, dtype = "cpu" if device is None else device, dtype or torch.bfloat16
        wanted = model.state_dict()
        tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
        names = [name for name in wanted if ".experts." not in name and name not in tied]
        model.load_state_dict({x: read(x, wanted[x].shape).to(device, dtype) for x in names}, strict=False, assign=True)
        model.tie_weights()
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)  # no checkpoint has its table
        return _switch(model, read)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise SetupError("load_gpt_oss needs transformers 5. Install it with: pip install transformers") from error
    return transformers


def _empty_model(folder: Path) -> Any:
    library, settings = _transformers(), _json(folder / "config.json")
    if settings.get("model_type") != "gpt_oss":
        raise CastironError(f"{folder} holds a model of the type {settings.get('model_type')!r}, not 'gpt_oss'.")
    with torch.device("meta"):
        model = library.GptOssForCausalLM(library.GptOssConfig.from_dict(settings))
    if (generation := folder / "generation_config.json").is_file():
        model.generation_config = library.GenerationConfig.from_dict(_json(generation))
    return model


def _json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CastironError(f"castiron can't read {path}: {error}") from error
    if not isinstance(found, dict):
        raise CastironError(f"{path} doesn't hold a JSON object.")
    return found


def _reader(folder: Path, stack: ExitStack) -> Callable[..., Tensor]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is no folder. To fetch a checkpoint, use huggingface_hub.snapshot_download.")
    index = folder / "model.safetensors.index.json"
    files = set(_json(index).get("weight_map", {}).values()) if index.is_file() else {"model.safetensors"}
    homes: dict[str, Any] = {}
    for file in sorted(files):
        try:
            opened = stack.enter_context(safe_open(folder / file, "pt"))
        except (OSError, SafetensorError) as error:
            raise CastironError(f"castiron can't read {folder / file}: {error}") from error
        homes |= dict.fromkeys(opened.keys(), opened)

    def read(name: str, shape: tuple[int, ...], is_bytes: bool = False) -> Tensor:
        if name not in homes:
            hint = " Its experts aren't in the published MXFP4 layout." * is_bytes
            raise CastironError(f"The checkpoint in {folder} has no tensor {name}.{hint}")
        tensor = homes[name].get_tensor(name)
        if tensor.shape != shape or not (tensor.dtype is torch.uint8 if is_bytes else tensor.is_floating_point()):
            wanted = f"{'torch.uint8' if is_bytes else 'floats'} {list(shape)}"
            raise CastironError(f"{name} in {folder} is {tensor.dtype} {list(tensor.shape)}, and should be {wanted}.")
        return tensor

    return read


def _switch(model: Any, read: Callable[..., Tensor]) -> Any:
    """Reads every layer's experts before it replaces any, so that a bad checkpoint leaves the model as it was."""
    config = getattr(model, "config", None)
    if config is None or config.model_type != "gpt_oss":
        raise TypeError(f"into= takes a gpt-oss model of transformers, not a {type(model).__name__}.")
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    found = []
    for number, layer in enumerate(model.base_model.layers):
        tensors, prefix = {}, f"model.layers.{number}.mlp.experts."
        for name, columns, k in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
            shape = count, columns, k // BLOCK
            tensors[f"{name}_blocks"] = read(f"{prefix}{name}_blocks", (*shape, BLOCK // 2), is_bytes=True)
            tensors[f"{name}_scales"] = column_major(read(f"{prefix}{name}_scales", shape, is_bytes=True))
            tensors[f"{name}_bias"] = read(f"{prefix}{name}_bias", shape[:2])
        found.append((layer.mlp, tensors))
    for mlp, tensors in found:
        like = mlp.router.weight
        mlp.experts = Mxfp4Experts(tensors, mlp.experts.alpha, mlp.experts.limit).to(like.device, like.dtype)
    return model.eval().requires_grad_(False)
