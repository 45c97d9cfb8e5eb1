"""`reproducible=True`. Only a GPU could break it, so the sizes fill one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash._functions.ordered_scatter import in_fixed_order
from tests.support import with_reference
from tests.support.oracle import attend, check, draw, learned, with_gradients
from tests.support.term_cases import everything, relative_bias
from tests.support.with_reference import chance, normal, runs

T = 2048
MASKS = {
    "none": {},
    "ranges": {"local_window_size": (900, 0), "key_value_seq_lengths": np.int32([T, 1500])},
    "ids": {"segment_ids": runs((0, 900, 1, 600, 0, 500, -1, 48))},
    "tables": {
        "mask": (
            with_reference.blocks(chance(0.5, 8, 16, 16), 128)
            & with_reference.array(chance(0.9, T, T))
            | with_reference.function(lambda b, n, i, j: (i - j) % 100 == n)
        ).mask
    },
}


def assert_repeats(inputs, **options):
    """This shows something only on a GPU, whose sums can change their order."""
    function = functools.partial(attend, reproducible=True, **options)
    compiled = jax.jit(functools.partial(with_gradients, function))
    arguments = jax.device_put((inputs, *learned(options)))
    first, *later = (jax.tree.leaves(compiled(*arguments)) for _ in range(6))
    assert all(np.isfinite(x).all() and x.any() for x in first[2:])
    for results in later:
        assert [np.asarray(x).tobytes() for x in results] == [
            np.asarray(x).tobytes() for x in first
        ]


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("mask", MASKS)
def test_grouped_heads_and_a_bias(mask, implementation):
    inputs = draw(jnp.bfloat16, B=2, T=T, N=8, K=2, H=128)
    assert_repeats(inputs, implementation=implementation, bias=normal(T, T), **MASKS[mask])


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(("H", "is_causal"), [(128, True), (64, True), (72, False)])
def test_no_part_of_dq_is_lost(H, is_causal, implementation):
    """Blocks hand their sums to each other. Without the right fences, a few in a million fail."""
    inputs = jax.device_put(draw(jnp.bfloat16, B=12, T=1000 if is_causal else 250, N=16, H=H))

    def d_query(**options):
        function = functools.partial(attend, is_causal=is_causal, **options)
        return jax.jit(lambda inputs: with_gradients(function, inputs)[2].astype(jnp.float32))

    want = d_query(implementation="xla")(inputs)
    for reproducible in (False, True):
        run = d_query(implementation=implementation, reproducible=reproducible)
        first = run(inputs)
        assert jnp.abs(first - want).max() <= 0.03 * jnp.abs(want).max()
        # Another order of the sum moves it by one rounding at most.
        bound = 0 if reproducible else 2**-7 * jnp.abs(first) + 1e-5
        assert all((jnp.abs(run(inputs) - first) <= bound).all() for _ in range(50))


@pytest.mark.parametrize("H", [32, 64, 128, 256])
@pytest.mark.parametrize("term", ["none", "dropout", "slopes"])
def test_it_is_right_when_no_tile_is_masked(term, H, implementation):
    """The kernels then have no branch for masks, and ptxas gives them other registers."""
    options = {
        "none": {"reproducible": True},
        "dropout": {
            "reproducible": True,
            "dropout_rate": 0.2,
            "dropout_key": jax.random.PRNGKey(0),
        },
        "slopes": {"alibi_slopes": np.float32([0.01])},  # Their gradient comes with a fixed order.
    }[term]
    check(draw(jnp.bfloat16, T=256, N=1, H=H), implementation, **options)


@pytest.mark.needs("gpu")
def test_every_term(implementation):
    inputs = draw(jnp.bfloat16, B=40, T=512, N=4, K=1, H=64)
    options = everything(40, 4, 512, 512)
    assert_repeats(inputs, implementation=implementation, **options)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(("H", "Hv"), [(512, 512), (576, 512), (320, 256)])
def test_wide_heads(H, Hv, implementation):
    inputs = draw(jnp.bfloat16, B=2, T=T, N=8, K=2, H=H, Hv=Hv)
    assert_repeats(inputs, implementation=implementation, is_causal=True)


@pytest.mark.needs("gpu")
def test_a_general_gather():
    assert_repeats(draw(jnp.float32, T=T), implementation="xla", score_mod=relative_bias(2))


def test_a_general_gather_is_still_right():
    check(draw(jnp.float32, B=2, T=70), "xla", score_mod=relative_bias(2), reproducible=True)


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_a_scatter_in_fixed_order(mode):
    index = np.random.default_rng(0).integers(0, 9, 300)

    def scatter(x):
        return jnp.ones((7, 3)).at[index].add(x, mode=mode)

    ordered, updates = in_fixed_order(scatter), normal(300, 3)
    assert " sort[" in str(jax.make_jaxpr(ordered)(updates))
    np.testing.assert_allclose(ordered(updates), scatter(updates), atol=1e-5)
