"""`attention` under vmap, scan, checkpoint and jit."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from tests.support import oracle, with_reference
from tests.support.cases import CASES, ints
from tests.support.oracle import assert_accurate, assert_close, draw, with_gradients
from tests.support.term_cases import TERM_CASES, slopes
from tests.support.with_reference import normal


@pytest.fixture
def attend(implementation):
    return functools.partial(jflash.attention, is_causal=True, implementation=implementation)


def loss_of(attend):
    return lambda *args: jnp.sum(jnp.sin(attend(*args).astype(jnp.float32)))


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap", "vmap of grad of vmap"])
def test_vmap_with_grad(order, attend, dtype):
    inputs, lengths = draw(dtype, B=6, T=150, N=4, K=2), ints(150, 3, 77, 0, 128, 149)

    def one(q, k, v, length):
        return attend(q, k, v, key_value_seq_lengths=length, return_residual=True)

    def differentiated(f):
        return lambda inputs, n: with_gradients(lambda *qkv: f(*qkv, n), inputs)

    nested = {
        "vmap of grad": jax.vmap(jax.vmap(differentiated(one))),
        "grad of vmap": differentiated(jax.vmap(jax.vmap(one))),
        "vmap of grad of vmap": jax.vmap(differentiated(jax.vmap(one))),
    }[order]
    results = jax.jit(nested)(
        *jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), (inputs, lengths))
    )
    results = [x.reshape(6, *x.shape[2:]) for x in results]
    assert_accurate(results, inputs, is_causal=True, key_value_seq_lengths=lengths)


@pytest.mark.parametrize("mapped", ["query", "value", "query_offset", "scale", "local_window_size"])
def test_vmap_over_one_argument_equals_a_loop(mapped, attend, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=70)
    values = {
        "query": np.stack([q, -q, q / 2]),
        "value": np.stack([v, -v, v / 2]),
        "query_offset": ints(-5, 0, 30),
        "scale": np.float32([0.1, -0.2, 0.3]),
        "local_window_size": ints(0, 9, 99),
    }[mapped]

    def loss(key, x):
        arguments = {"query": q, "key": key, "value": v, "query_seq_lengths": ints(70, 33)}
        return jnp.sum(jnp.sin(attend(**arguments | {mapped: x}).astype(jnp.float32)))

    gradient = jax.jit(jax.grad(loss))
    want = jnp.stack([gradient(k, x) for x in values])
    assert_close(jax.vmap(gradient, (None, 0))(k, values), want, dtype)


def test_jacobian(attend, dtype):
    q, k, v, *_ = draw(dtype, T=4, N=1, H=8)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    want = jax.jacrev(plain)(*(x.astype(np.float32) for x in (q, k, v)))
    assert_close(jax.jacrev(attend)(q, k, v), want, dtype)


POLICIES = {
    "everything": jax.checkpoint_policies.everything_saveable,
    "nothing": None,
    "names": jax.checkpoint_policies.save_only_these_names(*jflash.RESIDUAL_NAMES),
}


def layers(attend, policy, k, v, q):
    layer = jax.checkpoint(lambda x, kv: (x + attend(x, *kv), None), policy=policy)
    return lax.scan(layer, q, (k, v))[0]


@pytest.mark.parametrize("policy", POLICIES)
def test_scan_and_checkpoint(policy, attend, dtype):
    q, k, v, *_ = draw(dtype, B=3, T=140)

    def unrolled(k, v, x):
        for layer in range(3):
            x = x + attend(x, k[layer], v[layer])
        return x

    scanned = functools.partial(layers, attend, POLICIES[policy])
    got, want = (jax.jit(jax.grad(loss_of(f), (0, 1, 2)))(k, v, q[0]) for f in (scanned, unrolled))
    assert_close(got, want, dtype)


@pytest.mark.parametrize(("policy", "forwards"), [("nothing", 2), ("names", 1)])
def test_named_residuals_save_a_forward_pass(policy, forwards, attend, dtype):
    q, k, v, *_ = draw(dtype, B=3, T=140)
    loss = loss_of(functools.partial(layers, attend, POLICIES[policy]))
    program = str(jax.make_jaxpr(jax.grad(loss))(k, v, q[0]))
    assert len(re.findall(r"jflash_kernel\[", program)) == forwards + 1


@pytest.mark.parametrize("kind", [int, np.int32, lambda n: ints(n, 2 * n)])
def test_new_values_do_not_recompile(kind, attend, dtype, compiles):
    q, k, v, *_ = map(jnp.asarray, draw(dtype, B=2, T=33))

    def call(n):
        options = {"query_offset": kind(n), "key_value_seq_lengths": kind(n)}
        attend(q, k, v, local_window_size=ints(n, n), **options)

    call(1)
    assert not compiles(lambda: (call(2), call(3)))
    assert compiles(lambda: jax.jit(lambda q: -q)(q))


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("name", ["ragged_short", "ragged_decode_terms_by_head"])
def test_a_repeated_call_outside_jit_neither_traces_nor_compiles(
    name, differentiated, attend, dtype, compiles
):
    shape, options = (CASES | TERM_CASES)[name]
    inputs = jax.tree.map(jnp.asarray, draw(dtype, **shape))

    def call():
        function = functools.partial(attend, return_residual=True, **options)
        return with_gradients(function, inputs) if differentiated else function(*inputs[:3])

    call()
    assert not compiles(call)


def test_inside_a_while_loop(attend, dtype):
    q, k, v, *_ = draw(dtype, T=40)

    def step(n, total):
        return total + attend(q, k, v, query_offset=n, key_value_seq_lengths=40 - n)

    want = functools.reduce(lambda total, n: step(n, total), range(3), 0 * q)
    assert_close(jax.jit(lambda n: lax.fori_loop(0, n, step, 0 * q))(3), want, dtype)


def test_with_jit_disabled(attend, dtype):
    inputs = draw(dtype, B=2, T=40)
    with jax.disable_jit():
        results = with_gradients(functools.partial(attend, return_residual=True), inputs)
    assert_accurate(results, inputs, is_causal=True)


@pytest.mark.parametrize(
    "mask",
    [
        with_reference.function(lambda b, n, i, j: (i + j) % 3 > 0),
        with_reference.array(np.tri(40) > 0),
    ],
    ids=["function", "array"],
)
def test_numpy_arrays_under_an_evaluated_mask_with_jit_disabled(mask):
    inputs = jax.tree.map(np.asarray, draw(jnp.float32, B=2, T=40))
    with jax.disable_jit():
        results = jflash.attention(*inputs[:3], mask=mask.mask, return_residual=True)
    assert_accurate(results, inputs, mask=mask)


def test_cpu_arrays_under_jit_on_any_machine():
    inputs = draw(jnp.bfloat16, T=40)
    on_cpu = jax.device_put(inputs, jax.devices("cpu")[0])
    attend = functools.partial(jflash.attention, return_residual=True)
    assert_accurate(jax.jit(functools.partial(with_gradients, attend))(on_cpu), inputs)


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_vmap_with_shared_terms(order, implementation, dtype):
    inputs = draw(dtype, B=3, T=70)
    terms = {"bias": normal(2, 70, 70), "sinks": normal(2), "alibi_slopes": slopes(2)}
    one = functools.partial(oracle.attend, implementation=implementation, **terms)
    if order == "grad of vmap":
        results = with_gradients(jax.vmap(one, (0, 0, 0, None)), inputs, terms)
    else:
        *results, each = jax.vmap(functools.partial(with_gradients, one), (0, None))(inputs, terms)
        results.append({name: x.sum(0) for name, x in each.items()})
    assert_accurate(results, inputs, **terms)
