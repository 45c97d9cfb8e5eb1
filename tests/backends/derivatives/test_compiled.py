"""Which kernels the programs of derivatives hold once they are compiled for an H200.

The rules bind some kernels that only some programs use, so a jaxpr does not tell.
"""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jflash
from tests.support import h200, slow_back_end
from tests.support.cases import CAUSAL
from tests.support.derivatives import oracle, ways
from tests.support.h200_calls import arguments, derivative
from tests.support.kernel_names import kernels_in
from tests.support.meshes import collectives
from tests.support.oracle import draw
from tests.support.term_cases import relative_bias, slopes
from tests.support.with_reference import modifier, normal

pytestmark = pytest.mark.needs("mosaic compiler", "triton compiler")

#: Tests of the same kernels share a process, which compiles them once.
BACK_ENDS = [
    pytest.param(x, marks=pytest.mark.xdist_group(f"derivatives-{x}")) for x in ("hopper", "triton")
]
X = jax.ShapeDtypeStruct((2, 1024, 2, 64), jnp.bfloat16)


def one_layer(call, x, weight):
    return x + call(x * weight, x + weight, x - weight)


def scanned(layer):
    def model(call, x, weight):
        def step(x, weight):
            return layer(functools.partial(one_layer, call))(x, weight), None

        return lax.scan(step, x, jnp.stack([weight, -weight, weight]))[0]

    return model


KEEP = jax.checkpoint_policies.save_only_these_names(*jflash.RESIDUAL_NAMES)
MODELS = {
    "alone": one_layer,
    "scanned": scanned(lambda f: f),
    "remat": scanned(jax.checkpoint),
    "named_remat": scanned(functools.partial(jax.checkpoint, policy=KEEP)),
}


def square(x):
    return (x.astype(jnp.float32) ** 2).sum()


def jvp(f, x, weight):
    return jax.jvp(lambda x: f(x, weight), [x], [-x])


def jacfwd(f, x, weight):
    return jax.jacfwd(lambda a: (f(a[0] * x + a[1], weight),) * 2, has_aux=True)(x[0, :2, 0, 0])


def gradient(f, x, weight):
    return jax.grad(lambda weight: square(f(x, weight)))(weight)


def meanflow(f, x, weight):
    def loss(weight):
        out, tangent = jvp(f, x, weight)
        return square(out - lax.stop_gradient(tangent))

    return jax.value_and_grad(loss)(weight)


def forward_over_reverse(f, x, weight):
    return jax.jvp(functools.partial(gradient, f, x), [weight], [x])[1]


def reverse_over_reverse(f, x, weight):
    return jax.grad(lambda weight: square(gradient(f, x, weight)))(weight)


def reverse_over_forward(f, x, weight):
    return jax.grad(lambda weight: square(jvp(f, x, weight)[1]))(weight)


def kernels_of_step(step, model, implementation, forward_mode=True):
    how = {"implementation": implementation, "forward_mode": forward_mode}
    call = functools.partial(jflash.attention, **CAUSAL, **how)
    function = jax.jit(functools.partial(step, functools.partial(MODELS[model], call)))
    with slow_back_end.reasons() as reasons:
        compiled = h200.lower(function, (X, X)).compile()
    assert reasons == []
    return kernels_in(compiled)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("step", [jvp, jacfwd])
@pytest.mark.parametrize("implementation", BACK_ENDS)
def test_a_tangent_takes_one_kernel(implementation, step, model):
    assert kernels_of_step(step, model, implementation) == ["tangent"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("implementation", BACK_ENDS)
def test_meanflow_adds_the_backward_kernel(implementation, model):
    found = kernels_of_step(meanflow, model, implementation)
    if model == "remat":  # The backward pass makes the residuals again, with either kernel.
        assert found in (["backward", "forward", "tangent"], ["backward", "tangent", "tangent"])
    else:
        assert found == ["backward", "tangent"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("implementation", BACK_ENDS)
def test_forward_mode_costs_a_gradient_nothing(implementation, model):
    forwards = ["forward"] * (1 + (model == "remat"))
    assert kernels_of_step(gradient, model, implementation) == ["backward", *forwards]


@pytest.mark.parametrize("model", ["alone", "scanned"])
@pytest.mark.parametrize("step", [forward_over_reverse, reverse_over_reverse, reverse_over_forward])
@pytest.mark.parametrize("implementation", BACK_ENDS)
def test_second_derivatives_take_two_launches_of_theirs(implementation, step, model):
    found = kernels_of_step(step, model, implementation, step is reverse_over_forward)
    assert found.count("curvature") == 2
    assert found.count("tangent") == 1
    assert found.count("forward") == (step is reverse_over_reverse)


def reasons_for(way, options=(), along=None, dtype=jnp.bfloat16, H=64, **more):
    given = oracle.sample(way, draw(dtype, H=H), dict(options), along)
    h200.forget_kernels()
    with slow_back_end.reasons() as reasons:
        h200.lower(*oracle.program(given, **more))
    return "\n".join(reasons)


def forward_over_forward(f, arrays, cotangents, tangents):
    return ways.jvp(lambda x: ways.push_forward(f, x, tangents)[1], arrays, cotangents, tangents)


HVP, CURVED = ways.forward_over_reverse, modifier(lambda xp, s, *_: xp.sin(s))
ON_XLA = {
    "head size": dict(way=ways.jvp, H=264),
    "score_mod captures": dict(
        way=ways.jvp, options={"score_mod": relative_bias(2)}, along=["table"]
    ),
    "by a bias": dict(way=HVP, options={"bias": normal(64, 64)}, along=["bias"]),
    "alibi_slopes": dict(way=HVP, options={"alibi_slopes": slopes(2)}, along=["alibi_slopes"]),
    "adds to the score": dict(way=HVP, options={"score_mod": CURVED}),
    "higher derivative": dict(way=forward_over_forward, forward_mode=True),
}


@pytest.mark.parametrize("reason", ON_XLA)
def test_what_stays_on_xla_says_why(reason):
    assert reason in reasons_for(**ON_XLA[reason])
    assert reasons_for(**ON_XLA[reason], implementation="xla") == ""


@pytest.mark.parametrize("way", ways.WAYS.values())
@pytest.mark.parametrize("implementation", BACK_ENDS)
def test_temporary_arrays_are_a_few_times_the_queries(implementation, way):
    """At this length, a single bit for each score would take 128 times the queries' bytes."""
    inputs, _ = arguments(T=2**17, N=2, K=2, H=64)
    compiled = derivative(way, inputs, **CAUSAL, implementation=implementation)
    size = 2 * inputs.query.size
    assert compiled.memory_analysis().temp_size_in_bytes < (0.25 if way is ways.jvp else 6) * size


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("way", [ways.meanflow, ways.forward_over_reverse])
@pytest.mark.parametrize("implementation", BACK_ENDS)
def test_four_gpus_need_no_collective(implementation, way, kind):
    inputs, _ = arguments((2, 2), kind, T=1024, N=4, K=4, H=64)
    compiled = derivative(way, inputs, **CAUSAL, implementation=implementation)
    assert "tangent" in kernels_in(compiled)
    assert not collectives(compiled)
