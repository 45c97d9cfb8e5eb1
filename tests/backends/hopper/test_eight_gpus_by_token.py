"""Compiles for eight H200s with tokens sharded under plain `jax.jit`, and reads what each does."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import h200
from tests.support.by_token import KINDS
from tests.support.meshes import mesh_of
from tests.support.oracle import Inputs, with_gradients
from tests.support.traffic import bytes_sent

pytestmark = pytest.mark.needs("mosaic compiler")

DEVICES, T, H = 8, 32768, 128
L = T // DEVICES


@functools.cache
def mesh(kind):
    return mesh_of(kind, (1, DEVICES), h200.cards(DEVICES))


def array(kind, *shape, dtype=jnp.bfloat16, spec=(None, "model")):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh(kind), P(*spec)))


def stated(N, K, is_training):
    """The bytes in docs/guides/devices.md."""
    if K % DEVICES == 0:
        by_token = H * (16 * N + 12 * K) + 28 * N if is_training else 4 * H * (N + K)
        return {"all-to-all": by_token * L * (DEVICES - 1) / DEVICES}
    keys = 4 * H * K * L * (DEVICES - 1)
    if not is_training:
        return {"all-gather": keys, "collective-permute": 2 * H * N * L}
    queries = (8 * H + 14) * N * L
    return {"all-gather": 2 * keys, "reduce-scatter": 2 * keys, "collective-permute": queries}


def scores(compiled, kernel):
    """How many those kernels' queries and keys have, from their first two operands in 4-D."""
    lines = (x for x in compiled.as_text().splitlines() if f"jflash_{kernel}" in x)
    operands = (x.partition("operand_layout_constraints=")[2] for x in lines if "mosaic_gpu" in x)
    shapes = (re.findall(rf"bf16\[1,(\d+),(\d+),{H}\]", x) for x in operands)
    return sum(int(x[0][0]) * int(x[0][1]) * max(int(tokens) for tokens, _ in x) for x in shapes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("N", "K"), [(16, 8), (12, 4)])
def test_each_has_an_eighth_of_the_work_and_sends_the_stated_bytes(N, K, is_training, kind):
    tensors = (array(kind, 1, T, heads, H) for heads in (N, K, K, N))
    inputs = Inputs(*tensors, array(kind, 1, T, N, dtype=jnp.float32))
    attend = functools.partial(jflash.attention, is_causal=True, return_residual=is_training)
    function = (
        functools.partial(with_gradients, attend) if is_training else lambda x: attend(*x[:3])
    )
    compiled = jax.jit(function).lower(inputs).compile()

    want = stated(N, K, is_training)
    if is_training and K == DEVICES and kind == AxisType.Explicit:
        want["all-to-all"] -= 2 * H * (N + 2 * K) * L * 7 / 8  # XLA exchanges Q, K and V just once.
    assert bytes_sent(compiled, DEVICES) == want
    assert scores(compiled, "forward") == N * T * T / DEVICES
    assert scores(compiled, "backward") == is_training * N * T * T / DEVICES


@pytest.mark.parametrize(
    ("N", "kind"), [(8, AxisType.Auto), (4, AxisType.Auto), (4, AxisType.Explicit)]
)
def test_so_does_a_flax_layer(N, kind):
    pytest.importorskip("flax")
    layer = jflash.nn.linen.MultiHeadAttention(N, dtype=jnp.bfloat16, is_causal=True)
    x = array(kind, 1, T, N * H)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), jnp.zeros((1, 8, N * H)))
    parameters = jax.tree.map(lambda x: array(kind, *x.shape, dtype=x.dtype, spec=()), shapes)

    def step(parameters, x, d_out):
        out, pull_back = jax.vjp(layer.apply, parameters, x)
        return out, pull_back(d_out)

    compiled = jax.jit(step).lower(parameters, x, x).compile()
    sent = bytes_sent(compiled, DEVICES)
    # The parameters' gradients are summed, in at most their own dtype.
    assert sent.pop("all-reduce") <= 2 * 4 * sum(x.size for x in jax.tree.leaves(shapes))
    # Its lse has no cotangent to send.
    assert sent == pytest.approx(stated(N, N, is_training=True), rel=0.01)
    assert scores(compiled, "forward") == scores(compiled, "backward") == N * T * T / DEVICES
    assert compiled.output_shardings[0].is_equivalent_to(x.sharding, 3)
