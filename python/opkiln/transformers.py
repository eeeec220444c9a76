"""Runs a Llama, Qwen2 or Qwen3 model of transformers on opkiln: `convert(model)`."""

# The stub that declares the ops is generated, and lies only in the installed package.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers
from torch.nn.modules import module as all_modules
from transformers.activations import ACT2FN
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

import opkiln
from opkiln._transformers_attention import attend, autocast_dtype, make_layout

_Model = TypeVar("_Model")
_Rotation = tuple[torch.Tensor, torch.Tensor]
__all__ = ["convert"]

_FAMILIES = {"llama": modeling_llama, "qwen2": modeling_qwen2, "qwen3": modeling_qwen3}
_ACTIVATIONS = {
    torch.nn.SiLU: "silu",
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["relu"]): "relu",
    type(ACT2FN["gelu"]): "gelu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}

transformers.AttentionInterface.register("opkiln", attend)
transformers.AttentionMaskInterface.register("opkiln", make_layout)


def convert(model: _Model) -> _Model:
    """Switches the model to opkiln in place, for inference, and returns it.

    Its modules, parameters and state dict stay as they are. A model that is refused is unchanged.
    """
    root: Any = model
    config = getattr(root, "config", None)
    model_type = getattr(config, "model_type", type(model).__name__)
    if config is None or model_type not in _FAMILIES:
        raise opkiln.ArgumentError(f"the model is a {model_type}, expected {', '.join(_FAMILIES)}")
    family, prefix = _FAMILIES[model_type], model_type.capitalize()
    # By exact type: a subclass, such as a quantised Linear, computes something else.
    forwards: dict[type, Callable[..., Any]] = {
        torch.nn.Linear: _linear,
        getattr(family, f"{prefix}RMSNorm"): _norm,
        getattr(family, f"{prefix}MLP"): _gated_mlp,
        getattr(family, f"{prefix}Attention"): _self_attention,
    }
    changes = []
    for name, module in root.named_modules():
        forward = forwards.get(type(module))
        if forward is None:
            continue
        if _has_foreign_forward(module):
            raise opkiln.ArgumentError(
                f"another library has replaced the forward of {name}, as offloading does"
            )
        changes.append((module, forward))
    root.set_attn_implementation("opkiln")
    for module, forward in changes:
        module.forward = _Forward(forward, module)
    return model


class _Forward:
    """A module's forward. A bound method would make a cycle, and so keep the weights alive."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self._function, self._module = function, weakref.ref(module)
        # It has the module's parameters, for a forward that outlives it, as a shallow copy's does.
        self._twin = copy.copy(module)
        vars(self._twin).pop("forward", None)

    def _owner(self) -> Any:
        module = self._module()
        return self._twin if module is None else module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._function, self._owner(), self._twin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._function, module, self._twin = state
        self._module = weakref.ref(module)


def _has_foreign_forward(module: Any) -> bool:
    return "forward" in module.__dict__ and not isinstance(module.forward, _Forward)


def _may_be_bypassed(module: Any) -> bool:
    """Whether calling the module does no more than its type says."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or _has_foreign_forward(module)
    )


def _linear(module: Any, x: torch.Tensor) -> Any:
    dtype = autocast_dtype(x)
    if dtype is None:
        return opkiln.linear(x, module.weight, module.bias)
    if module.weight.dtype != dtype:  # Only PyTorch can reuse the copy that autocast makes.
        return torch.nn.functional.linear(x, module.weight, module.bias)
    return opkiln.linear(x.to(dtype), module.weight, module.bias)


def _norm(module: Any, x: torch.Tensor) -> Any:
    weight = module.weight
    if weight.dtype != x.dtype:
        x = x.to(torch.promote_types(weight.dtype, x.dtype))
    return opkiln.rms_norm(x, weight, eps=module.variance_epsilon)


def _gated_mlp(module: Any, x: torch.Tensor) -> Any:
    """One gated `linear` would need a joined copy of the weights, which could then go stale."""
    gate, up = module.gate_proj, module.up_proj
    activation = _ACTIVATIONS.get(type(module.act_fn))
    if (
        activation is None
        or type(gate) is not torch.nn.Linear  # As with an adapter.
        or type(up) is not torch.nn.Linear
        or not all(_may_be_bypassed(each) for each in (gate, up, module.act_fn))
        or not (autocast_dtype(x) or x.dtype) == x.dtype == gate.weight.dtype == up.weight.dtype
    ):
        return type(module).forward(module, x)
    rows = x.flatten(0, -2)
    operands = {"gate": opkiln.linear(rows, gate.weight, gate.bias, activation=activation)}
    epilogue = "acc * gate"
    if up.bias is not None:
        operands["bias"], epilogue = up.bias, "(acc + bias) * gate"
    hidden: Any = opkiln.matmul(rows, up.weight.t(), epilogue=epilogue, operands=operands)
    return module.down_proj(hidden.view(*x.shape[:-1], hidden.size(-1)))


def _rope_arguments(cos: Any, sin: torch.Tensor, batch: int) -> _Rotation:
    """`rope`'s positions and table, from the model's own angles, so any scaling rule holds."""
    # All layers of a pass get the same angles, so the first leaves its work on them.
    key = None
    if not torch.compiler.is_compiling():
        key = batch, id(sin), *(0 if x.is_inference() else x._version for x in (cos, sin))
        if (kept := getattr(cos, "_opkiln_rope", None)) is not None and kept[0] == key:
            return kept[1], kept[2]
    half = cos.size(-1) // 2  # The second half repeats the first.
    table = torch.cat([x[..., :half].float() for x in (cos, sin)], -1).flatten(0, 1)
    rows = torch.arange(table.size(0), device=cos.device).view(cos.shape[:2])
    positions = rows.expand(batch, -1).flatten()
    if key is not None:
        cos._opkiln_rope = key, positions, table, sin  # Held, sin keeps its id.
    return positions, table


def _self_attention(
    module: Any,
    hidden_states: torch.Tensor,
    position_embeddings: _Rotation,
    attention_mask: Any,
    cache: Any = None,
    past_key_values: Any = None,  # The cache's name in earlier releases.
    **settings: Any,
) -> tuple[Any, Any]:
    """Stands in for the module's own only because rope has no extension point."""
    batch, tokens, _ = hidden_states.shape
    q, k, v = (
        projection(hidden_states).view(batch, tokens, -1, module.head_dim)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    rotation = _rope_arguments(*position_embeddings, batch)
    q, k = (opkiln.rope(x.flatten(0, 1), *rotation).view(x.shape) for x in (q, k))
    if q.dtype != v.dtype:  # Under autocast, a norm's float32 weight has widened them.
        q, k = q.to(v.dtype), k.to(v.dtype)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    cache = past_key_values if cache is None else cache
    if cache is not None:
        places = [settings] if "cache_position" in settings else []  # Earlier releases need it.
        k, v = cache.update(k, v, module.layer_idx, *places)
    attention = ALL_ATTENTION_FUNCTIONS.get(
        module.config._attn_implementation, modeling_llama.eager_attention_forward
    )
    settings["dropout"] = module.attention_dropout if module.training else 0.0
    settings["sliding_window"] = getattr(module, "sliding_window", None)
    heads, weights = attention(module, q, k, v, attention_mask, scaling=module.scaling, **settings)
    return module.o_proj(heads.reshape(batch, tokens, -1)), weights
