"""What only the Haiku layer does: its masks' axes, its subclasses and its policies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support.frameworks import HEADS, haiku, inputs
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

X = inputs(T=8)
CAUSAL = np.tri(8, dtype=bool)[None, None]


@pytest.mark.parametrize("shape", [(4, 4, 4), (4, 4)])
def test_haiku_refuses_a_mask_whose_first_axis_may_be_the_batch(shape):
    x = inputs(B=HEADS, T=HEADS)
    with pytest.raises(ValueError, match=r"mask must have 4 axes"):
        haiku(True, x)(x, mask=np.ones(shape, bool))
    with pytest.raises(ValueError, match=r"mask must have 4 axes"):
        haiku(True, x)(x, mask=np.ones(shape, bool) & masks.Causal())


def test_haiku_takes_a_mask_for_all_rows():
    assert_close(haiku(True, X)(X, mask=CAUSAL[0, 0]), haiku(False, X)(X, mask=CAUSAL), jnp.float32)


def test_haiku_uses_a_subclasss_projection():
    hk = pytest.importorskip("haiku")

    def run(base, **settings):
        class Normalised(base):
            def _linear_projection(self, x, head_size, name=None):
                heads = super()._linear_projection(x, head_size, name)
                return hk.LayerNorm(-1, True, True)(heads)

        layer = functools.partial(Normalised, HEADS, 8, w_init=hk.initializers.VarianceScaling())
        model = hk.transform(lambda x: layer(**settings)(x, x, x))
        parameters = model.init(jax.random.key(0), X)
        return parameters, model.apply(parameters, None, X)

    ours, theirs = run(jflash.nn.haiku.MultiHeadAttention), run(hk.MultiHeadAttention)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_close(ours, theirs, jnp.float32)


def test_haiku_follows_the_policy_of_its_own_layer():
    hk, jmp = pytest.importorskip("haiku"), pytest.importorskip("jmp")
    seen = []

    def function(query, *rest, **options):
        seen.append(query.dtype)
        return jflash.attention(query, *rest, **options)

    with hk.mixed_precision.push_policy(
        hk.MultiHeadAttention, jmp.get_policy("p=f32,c=bf16,o=f16")
    ):
        ours, theirs = haiku(True, X, attention_fn=function), haiku(False, X)
        got, want = ours(X), theirs(X)
    assert (got.dtype, set(seen)) == (want.dtype, {np.dtype(jnp.bfloat16)})
    assert {x.dtype for x in jax.tree.leaves(ours.parameters)} == {np.dtype("float32")}
    assert_close(got, want, jnp.bfloat16)
