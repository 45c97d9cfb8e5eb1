"""jflash and its peers, behind one interface."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jflash
from jflash._timing import forward_and_backward


class Prepared(NamedTuple):
    """Compiled calls on fixed inputs. `both` gives out, dQ, dK and dV. All are [B, T, N, H]."""

    forward: Callable[[], Any]
    both: Callable[[], Sequence[Any]]


class Unsupported(Exception):
    """The contender does not offer this case."""


def _from_jax(attend: Callable[..., Any], inputs: Sequence[jax.Array], causal: bool) -> Prepared:
    attend = functools.partial(attend, is_causal=causal)
    forward = jax.jit(attend).lower(*inputs[:3]).compile()
    both = jax.jit(forward_and_backward(attend)).lower(*inputs).compile()
    return Prepared(functools.partial(forward, *inputs[:3]), functools.partial(both, *inputs))


def tokamax_attention(implementation: str) -> Callable[..., jax.Array]:
    import tokamax
    from absl import flags

    flags.FLAGS(["benchmark"])
    return functools.partial(tokamax.dot_product_attention, implementation=implementation)


def _tokamax(inputs: Sequence[jax.Array], causal: bool) -> Prepared:
    return _from_jax(tokamax_attention("mosaic"), inputs, causal)


def _flash_attention_3(inputs: Sequence[jax.Array], causal: bool) -> Prepared:
    if inputs[0].shape[-1] != 128:
        raise Unsupported("its wheel has only head size 128")
    import flash_attn3_jax

    return _from_jax(flash_attn3_jax.flash_mha, inputs, causal)


def flex_attention(
    inputs: Sequence[jax.Array],
    sees: Callable[..., Any] | None,
    by_row: bool = False,
    score_mod: Callable[..., Any] | None = None,
) -> Prepared:
    """`sees` is its mask function. The block mask is built once, and not timed."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The cells fill the cores.
    torch = _torch()
    from torch.nn.attention import flex_attention as flex

    B, T, N, _ = inputs[0].shape
    mask = None if sees is None else flex.create_block_mask(sees, B if by_row else None, None, T, T)
    torch.cuda.empty_cache()
    attend = functools.partial(
        torch.compile(flex.flex_attention, dynamic=False),
        score_mod=score_mod,
        block_mask=mask,
        enable_gqa=inputs[1].shape[2] < N,
    )
    return _from_torch(attend, inputs)


def cudnn_with_dropout(inputs: Sequence[jax.Array], rate: float) -> Prepared:
    """Causal. It goes through torch, as `jax.nn` has no dropout."""
    return _sdpa("CUDNN_ATTENTION", inputs, True, dropout_p=rate)


def _sdpa(backend: str, inputs: Sequence[jax.Array], causal: bool, **options: Any) -> Prepared:
    torch = _torch()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(*operands: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            function = torch.nn.functional.scaled_dot_product_attention
            return function(*operands, is_causal=causal, **options)

    return _from_torch(attend, inputs)


def _torch() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise Unsupported("torch was built without CUDA")
    return torch


def _from_torch(attend: Callable[..., Any], inputs: Sequence[jax.Array]) -> Prepared:
    torch = _torch()
    *operands, d_out = (torch.from_dlpack(x).transpose(1, 2).contiguous() for x in inputs)
    leaves = [x.detach().requires_grad_() for x in operands]

    def both() -> list[Any]:
        out = attend(*leaves)
        return [x.transpose(1, 2) for x in (out, *torch.autograd.grad(out, leaves, d_out))]

    prepared = Prepared(lambda: attend(*operands).transpose(1, 2), both)
    wait([call() for call in prepared])  # It compiles at the first call.
    return prepared


def _dense_flex_attention(inputs: Sequence[jax.Array], causal: bool) -> Prepared:
    return flex_attention(inputs, (lambda b, n, i, j: j <= i) if causal else None)


def _jax_nn(implementation: Any) -> Callable[..., Prepared]:
    attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    return functools.partial(_from_jax, attend)


def _jflash(implementation: str | None) -> Callable[..., Prepared]:
    attend = functools.partial(jflash.attention, implementation=implementation)
    return functools.partial(_from_jax, attend)


class Contender(NamedTuple):
    prepare: Callable[[Sequence[jax.Array], bool], Prepared]
    module: str
    platforms: tuple[str, ...] = ("gpu",)


CONTENDERS = {
    "jflash": Contender(_jflash(None), "jflash", ("cpu", "gpu")),
    "jax.nn": Contender(_jax_nn("xla"), "jax", ("cpu",)),
    "cuDNN": Contender(_jax_nn("cudnn"), "jax"),
    "tokamax": Contender(_tokamax, "tokamax"),
    "FlashAttention-3": Contender(_flash_attention_3, "flash_attn3_jax"),
    "FlexAttention": Contender(_dense_flex_attention, "torch"),
    # Those for no platform run only where a benchmark names them.
    "FlashAttention-2": Contender(functools.partial(_sdpa, "FLASH_ATTENTION"), "torch", ()),
    "Hopper": Contender(_jflash("hopper"), "jflash", ()),
    "Triton": Contender(_jflash("triton"), "jflash", ()),
}


def installed(platform: str) -> list[str]:
    return [
        name
        for name, contender in CONTENDERS.items()
        if platform in contender.platforms and importlib.util.find_spec(contender.module)
    ]


def has_hopper() -> bool:
    x = jax.ShapeDtypeStruct((1, 4096, 1, 64), "bfloat16")
    return jflash.explain(x, x, x).implementation == "hopper"


def wait(result: Any) -> None:
    """Waits for JAX's or torch's results."""
    if all(isinstance(x, jax.Array) for x in jax.tree.leaves(result)):
        jax.block_until_ready(result)
    else:
        importlib.import_module("torch").cuda.synchronize()


def last_heads(x: Any, K: int) -> np.ndarray:
    """The last of K groups of heads in the last batch row, as float32 [1, T, heads / K, H]."""
    part = x[-1:, :, -(x.shape[2] // K) :]
    return np.asarray(
        part if isinstance(part, jax.Array) else part.detach().float().cpu(), np.float32
    )
