"""jflash and its peers, behind one interface."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

import jflash
from jflash._selfcheck.timing import forward_and_backward

#: How many of each batch row's tokens are not padding, if there is any.
Lengths: TypeAlias = jax.Array | None


class Prepared(NamedTuple):
    """Compiled calls on fixed inputs. `both` gives out, dQ, dK and dV. All are [B, T, N, H]."""

    forward: Callable[[], Any]
    both: Callable[[], Sequence[Any]] | None


class Contender(NamedTuple):
    """Attributes:
    prepare: Takes the inputs, whether the mask is causal, and the lengths.
    module: What it needs installed.
    platforms: Where it runs unless a benchmark names it.
    decode: Attends from the last tokens of caches. It takes q, k, v and the lengths.
    """

    prepare: Callable[[Sequence[jax.Array], bool, Lengths], Prepared]
    module: str
    platforms: tuple[str, ...] = ("gpu",)
    decode: Callable[..., jax.Array] | None = None


class Unsupported(Exception):
    """The contender does not offer this case."""


def _from_jax(
    attend: Callable[..., Any], inputs: Sequence[jax.Array], causal: bool, lengths: Lengths = None
) -> Prepared:
    names = () if lengths is None else ("query_seq_lengths", "key_value_seq_lengths")

    def forward(lengths: Lengths, *operands: jax.Array) -> jax.Array:
        return attend(*operands, is_causal=causal, **dict.fromkeys(names, lengths))

    def both(lengths: Lengths, *operands: jax.Array) -> Any:
        return forward_and_backward(functools.partial(forward, lengths))(*operands)

    return Prepared(_compiled(forward, lengths, *inputs[:3]), _compiled(both, lengths, *inputs))


def _compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function).lower(*arguments).compile(), *arguments)


def decoding(
    contender: Contender, inputs: Sequence[jax.Array], lengths: jax.Array, layers: int
) -> Prepared:
    """One step of layers that share the lengths. It gives the first and the last output."""
    if (decode := contender.decode) is None:
        raise Unsupported("it has no call for a cache")
    if decode is _flash_attention_3_decode:
        # It does not choose. A split of the longest row is about one multiprocessor's share.
        rows = inputs[1].shape[2] * int(lengths.sum()) / int(lengths.max())
        decode = functools.partial(decode, splits=max(int(jax.devices()[0].core_count / rows), 1))
    may_stay_in_l2 = inputs[1].nbytes < 2**27
    caches = (
        [[x.copy() for x in inputs[1:3]] for _ in range(layers)]
        if may_stay_in_l2
        else [inputs[1:3]]
    )

    def step(query: jax.Array, caches: list[Any], lengths: jax.Array) -> list[jax.Array]:
        outs = [query]
        for layer in range(layers):  # As in a model, a layer waits for the one before.
            outs.append(decode(outs[-1], *caches[layer % len(caches)], lengths))
        return [outs[1], *outs[2:][-1:]]

    return Prepared(_compiled(step, inputs[0], caches, lengths), None)


def tokamax_attention(implementation: str) -> Callable[..., jax.Array]:
    import tokamax
    from absl import flags

    flags.FLAGS(["benchmark"])
    return functools.partial(tokamax.dot_product_attention, implementation=implementation)


def _tokamax(*operands: jax.Array, **options: Any) -> jax.Array:
    return tokamax_attention("mosaic")(*operands, **options)


def _flash_attention_3(inputs: Sequence[jax.Array], causal: bool, lengths: Lengths) -> Prepared:
    if not 64 < inputs[0].shape[-1] <= 128 or lengths is not None:
        raise Unsupported("its wheel has only the kernels for head size 128")
    import flash_attn3_jax

    return _from_jax(flash_attn3_jax.flash_mha, inputs, causal)


def _flash_attention_3_decode(query: Any, key: Any, value: Any, lengths: Any, splits: int) -> Any:
    import flash_attn3_jax

    return flash_attn3_jax.flash_mha_with_kvcache(
        query, key, value, cache_seqlens=lengths, is_causal=True, num_splits=splits
    )


def _cudnn(inputs: Sequence[jax.Array], causal: bool, lengths: Lengths) -> Prepared:
    (_, T, _, H), (_, S, _, Hv) = inputs[0].shape, inputs[2].shape
    if Hv != H or T % 2 or S % 2:  # `jax.nn` refuses these.
        return _sdpa("CUDNN_ATTENTION", inputs, causal, lengths)
    return _from_jax(_jax_nn("cudnn"), inputs, causal, lengths)


def _seeing_all(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Decoding for a peer whose causal mask cannot start in the middle of the keys."""
    return lambda q, k, v, lengths: attend(q, k, v, key_value_seq_lengths=lengths)


def jflash_decode(query: Any, key: Any, value: Any, lengths: Any) -> jax.Array:
    offset = lengths - query.shape[1]
    return jflash.attention(
        query, key, value, is_causal=True, query_offset=offset, key_value_seq_lengths=lengths
    )


def flex_attention(
    inputs: Sequence[jax.Array],
    sees: Callable[..., Any] | None,
    by_row: bool = False,
    score_mod: Callable[..., Any] | None = None,
) -> Prepared:
    """`sees` is its mask function. The block mask is built once, and not timed."""
    if os.environ.get("TRITON_CACHE_DIR") == "":  # As jax-triton leaves it, which tokamax imports.
        del os.environ["TRITON_CACHE_DIR"]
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
    return _sdpa("CUDNN_ATTENTION", inputs, True, None, dropout_p=rate)


def _sdpa(
    backend: str, inputs: Sequence[jax.Array], causal: bool, lengths: Lengths, **options: Any
) -> Prepared:
    assert lengths is None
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

    def forward() -> Any:
        return attend(*operands).transpose(1, 2)

    wait([forward(), both()])  # It compiles at the first call.
    return Prepared(forward, both)


def _dense_flex_attention(inputs: Sequence[jax.Array], causal: bool, lengths: Lengths) -> Prepared:
    assert lengths is None
    return flex_attention(inputs, (lambda b, n, i, j: j <= i) if causal else None)


def _jax_nn(implementation: Any) -> Callable[..., jax.Array]:
    return functools.partial(jax.nn.dot_product_attention, implementation=implementation)


def _jflash(implementation: str | None) -> Callable[..., Prepared]:
    attend = functools.partial(jflash.attention, implementation=implementation)
    return functools.partial(_from_jax, attend)


CONTENDERS = {
    "jflash": Contender(_jflash(None), "jflash", ("cpu", "gpu"), jflash_decode),
    "jax.nn": Contender(functools.partial(_from_jax, _jax_nn("xla")), "jax", ("cpu",)),
    "cuDNN": Contender(_cudnn, "jax", decode=_seeing_all(_jax_nn("cudnn"))),
    "tokamax": Contender(
        functools.partial(_from_jax, _tokamax), "tokamax", decode=_seeing_all(_tokamax)
    ),
    "FlashAttention-3": Contender(
        _flash_attention_3, "flash_attn3_jax", decode=_flash_attention_3_decode
    ),
    "FlexAttention": Contender(_dense_flex_attention, "torch"),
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
