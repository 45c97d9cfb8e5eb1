"""A parameter that a function in nnx's layer captures is learned, or is refused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support.frameworks import HEADS, WIDTH, inputs, nnx
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
flax = pytest.importorskip("flax.nnx")
attention_fn = jflash.nn.linen.attention_fn


X = inputs(T=8)
SLOPES = np.float32([0.5, 0.25, 0.1, 0.05])


class Decay(flax.Module):
    def __init__(self):
        self.rates = flax.Param(jnp.array(SLOPES))

    def __call__(self, s, b, n, i, j):
        return s - self.rates[n] * abs(i - j)


class Gated(flax.Module):
    """It has a parameter of its own, beside a function."""

    def __init__(self, function):
        self.gate, self.function = flax.Param(jnp.ones(())), function

    def __call__(self, *arguments):
        return self.gate[...] * self.function(*arguments)


@dataclasses.dataclass(slots=True, eq=False)
class Slotted:
    function: object

    def __call__(self, *arguments):
        return self.function(*arguments)


class Counting(flax.Module):
    """It changes a variable of its own, beside a function."""

    def __init__(self, function):
        self.calls, self.function = flax.Variable(jnp.int32(0)), function

    def __call__(self, *arguments, **options):
        self.calls[...] += 1
        return self.function(*arguments, **options)


class Model(flax.Module):
    """`way` says how the layer gets its `score_mod`."""

    def __init__(self, way):
        def closure(*arguments):
            return self.decay(*arguments)

        def wrapper(*projections, **options):
            return attention_fn(*projections, sinks=jnp.exp(self.decay.rates[...]), **options)

        def plain(*projections, **_):
            return jflash.attention(*projections, score_mod=closure)

        is_flaxs = way.startswith("flax")
        kind = flax.MultiHeadAttention if is_flaxs else jflash.nn.nnx.MultiHeadAttention
        settings = {
            "closure": {"score_mod": closure},
            "bound": {"attention_fn": attention_fn(score_mod=closure)},
            "flax": {"attention_fn": attention_fn(score_mod=closure)},
            "wrapper": {"attention_fn": wrapper},
            "stateful": {"attention_fn": Counting(wrapper)},
            "flax plain": {"attention_fn": plain},
            "checkpoint": {"score_mod": jax.checkpoint(closure)},
            "slots": {"score_mod": Slotted(closure)},
            "gated": {"score_mod": Gated(closure)},
            "module": {"score_mod": Decay()},
            "slopes": {"alibi_slopes": flax.Param(jnp.array(SLOPES))},
        }
        self.layer = kind(HEADS, WIDTH, decode=False, rngs=flax.Rngs(0), **settings.get(way, {}))
        self.decay, self.way = Decay(), way

    def __call__(self):
        options = {"score_mod": lambda *x: self.decay(*x)} if self.way == "call" else {}
        return jnp.square(self.layer(X, **options)).sum()


def test_nnx_learns_what_a_score_mod_holds():
    gradient = flax.jit(flax.grad(lambda model: model()))
    want = gradient(Model("slopes"))["layer"]["alibi_slopes"]
    assert_close(gradient(Model("module"))["layer"]["score_mod"], want, jnp.float32)
    assert_close(gradient(Model("call"))["decay"], want, jnp.float32)


LOST = ["closure", "bound", "wrapper", "stateful", "checkpoint", "slots", "gated"]


@pytest.mark.parametrize("way", [*LOST, "flax", "flax plain"])
def test_nnx_refuses_a_parameter_that_it_could_not_learn(way):
    with pytest.raises(ValueError, match=r"captures an nnx\.Param"):
        flax.grad(lambda model: model())(Model(way))


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_function_that_reaches_a_parameter_and_reads_none_runs_once(is_ours):
    owner, inner = Decay(), jax.jit(jflash.attention)
    owner.calls = flax.Variable(jnp.int32(0))

    def function(*projections, **_):
        owner.calls[...] += 1
        return inner(*projections)

    assert_close(nnx(is_ours, X, attention_fn=function)(X), nnx(False, X)(X), jnp.float32)
    assert owner.calls[...] == 1


def test_a_stateful_module_that_reaches_a_parameter_runs_once():
    owner = Decay()
    function = Counting(lambda *x, **options: owner and attention_fn(*x, **options))
    layer = jflash.nn.nnx.MultiHeadAttention(
        HEADS, WIDTH, decode=False, attention_fn=function, rngs=flax.Rngs(0)
    )
    assert_close(
        flax.jit(lambda layer: layer(X))(layer), nnx(False, X, draws_weights=True)(X), jnp.float32
    )
    assert function.calls[...] == 1


def test_nnx_refuses_one_that_was_restored_from_numpy():
    model = Model("closure")
    flax.update(model, jax.device_get(flax.state(model)))
    model.layer.score_mod = lambda s, b, n, *_: s * jnp.asarray(model.decay.rates[...])[n]
    with pytest.raises(ValueError, match=r"captures an nnx\.Param"):
        model()


GLOBAL = Decay()


class Callable:
    def __call__(self, *arguments):
        return sum(GLOBAL(*arguments) for _ in range(1))


def test_nnx_refuses_a_global_one():
    with pytest.raises(ValueError, match=r"captures an nnx\.Param"):
        nnx(True, X, score_mod=Callable())(X)


@pytest.mark.parametrize("is_ours", [True, False])
def test_nnx_takes_a_module_as_attention_fn(is_ours):
    class Sloped(Decay):
        def __call__(self, *projections, **options):
            return attention_fn(*projections, alibi_slopes=self.rates[...], **options)

    want = nnx(True, X, alibi_slopes=SLOPES)(X)
    assert_close(nnx(is_ours, X, attention_fn=Sloped())(X), want, jnp.float32)


def test_nnx_takes_a_constant_that_a_parameter_started_from():
    rates = jnp.array(SLOPES)
    kept, want = flax.Param(rates), nnx(True, X, alibi_slopes=SLOPES)(X)
    layer = nnx(True, X, score_mod=lambda s, b, n, i, j: s - rates[n] * abs(i - j))
    assert kept.get_value() is rates
    assert_close(layer(X), want, jnp.float32)
