"""Makes a function of torch into a `Call`, which on a GPU is timed as a CUDA graph.

Without the graph, Python's overhead would count against torch's peers, where JAX's is compiled.
"""

import functools
import os
from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.attention import Attention, decoding_step
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.paged import Paged

Results = Sequence[torch.Tensor]
Attend = Callable[..., torch.Tensor]


def tensor(x: jax.Array | np.ndarray) -> torch.Tensor:
    """On JAX's device. A JAX array is shared, not copied."""
    if jax.default_backend() == "gpu" and not torch.cuda.is_available():
        raise Unsupported("torch was built without CUDA")
    shared = torch.from_dlpack(jax.block_until_ready(jax.numpy.asarray(x)))
    # JAX would use a temporary's memory again while torch's stream has yet to read it.
    return shared if isinstance(x, jax.Array) else shared.cpu().to(shared.device)


def repair_triton_cache() -> None:
    """jax-triton leaves this variable empty, which Triton would take for a folder."""
    if os.environ.get("TRITON_CACHE_DIR") == "":
        del os.environ["TRITON_CACHE_DIR"]


def call(run: Callable[[], Results], layers: int = 1) -> Call:
    """Runs it once, as that is when torch's libraries compile."""
    repair_triton_cache()
    if not run()[0].is_cuda:
        return Call(run, layers=layers)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return Call(run, layers=layers, capture=functools.partial(_as_graph, run, layers))


def _as_graph(run: Callable[[], Results], layers: int) -> Call:
    graph = _Graph(run)
    return Call(graph.replay, graph.replay_afresh, layers)


class _Graph:
    def __init__(self, run: Callable[[], Results]) -> None:
        # The graph holds only the addresses of the inputs. This keeps them from being freed.
        self._run = run
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        # Libraries set up workspaces for each stream, which they cannot do in a capture.
        with torch.cuda.stream(stream):
            run()
        # In the default mode, a call of CUDA from one of JAX's threads could spoil the capture.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="relaxed"):
            self._outputs = run()

    def replay(self) -> Results:
        self._graph.replay()
        return self._outputs

    def replay_afresh(self) -> Results:
        """A kernel that went to another stream is not in the graph, and must not pass the check."""
        torch.cuda.synchronize()
        for output in self._outputs:
            output.fill_(torch.nan)
        return self.replay()


def attention_call(
    attend: Attend,
    attention: Attention,
    which: Pass,
    *,
    heads_first: bool = False,
    learned: Sequence[torch.Tensor] = (),
    both: Callable[..., Results] | None = None,
) -> Call:
    """All layers of one pass. It gives a layer's out, dQ, dK and dV, as [B, T, N, H].

    Args:
      attend: Takes the query, the key, the value and `learned`.
      heads_first: Whether it gets contiguous [B, N, T, H], which is made beforehand.
      learned: More arguments that get gradients.
      both: Takes the query, the key, the value and dO, if autograd is not to be used.
    """
    if which == "backward":
        raise Unsupported("autograd's backward pass cannot be captured without its forward pass")
    operands = attention.operands
    if attention.cache_lengths is not None:
        assert not heads_first
        caches = [(tensor(key), tensor(value)) for key, value in operands.caches]
        arguments = attend, tensor(operands.query), caches, attention.layers
        return call(functools.partial(decoding_step, *arguments), attention.layers)

    inputs = [tensor(x) for x in operands.qkv_and_d_out]
    if heads_first:
        inputs = [x.transpose(1, 2).contiguous() for x in inputs]
    *qkv, d_out = inputs

    def layer() -> Results:
        if which == "forward":
            return [attend(*qkv, *learned)]
        if both:
            return both(*inputs)
        # New leaves each time: autograd ties a leaf to the stream on which it first saw it.
        leaves = [x.detach().requires_grad_() for x in (*qkv, *learned)]
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, d_out)[:3]]

    def run() -> Results:
        for _ in range(attention.layers):
            results = layer()
        return [x.transpose(1, 2) for x in results] if heads_first else results

    return call(run, attention.layers)


def paged_call(attend: Attend, paged: Paged) -> Call:
    """All layers. `attend` takes the query, and the pools of keys and of values."""
    query, pools, _ = paged.operands
    step = functools.partial(
        decoding_step, attend, tensor(query), jax.tree.map(tensor, pools), paged.layers
    )
    return call(step, paged.layers)


def latent_call(attend: Attend, paged: Paged) -> Call:
    """All layers. `attend` takes the query, and the latent's pool."""
    query = tensor(paged.operands.query)
    pools = [tensor(pool) for pool, _ in paged.operands.caches]

    def run() -> Results:
        return [attend(query, pools[layer % len(pools)]) for layer in range(paged.layers)]

    return call(run, paged.layers)


def scaled_dot_product_attention(backend: str, attention: Attention, which: Pass) -> Call:
    """torch's own function, held to one of its back ends."""
    attention.refuse_all_but("causal", "dropout")

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                *qkv,
                dropout_p=attention.dropout,
                is_causal=attention.causal,
                enable_gqa=attention.shape.K < attention.shape.N,
            )

    return attention_call(attend, attention, which, heads_first=True)


def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """How many blocks each row has, and all columns with those of its blocks first."""
    columns = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).int().contiguous(), columns.int().contiguous()
