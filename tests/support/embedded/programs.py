"""Programs that surround a call, as a model's do.

Each is a way to compute `stack([f(x) for x in xs])`, for pytrees whose leaves are stacked along
axis 0. They differ in the buffers that XLA gives a kernel.
"""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jflash


def _count(xs):
    return len(jax.tree.leaves(xs)[0])


def _read(xs, i):
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), xs)


def _write(buffers, values, i):
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, i, 0), buffers, values)


def _buffers(f, xs):
    """For the results. They start as NaN, which shows whatever a kernel leaves unwritten."""
    shapes = jax.eval_shape(f, _read(xs, 0))
    return jax.tree.map(lambda x: jnp.full((_count(xs), *x.shape), jnp.nan, x.dtype), shapes)


def layers(f, xs):
    """The first array is handed from layer to layer, and the others are stacked like weights."""
    (first, *rest), structure = jax.tree.flatten(xs)

    def layer(carried, own):
        following, *weights = own
        return following, f(structure.unflatten([carried, *weights]))

    return lax.scan(layer, first[0], [jnp.roll(first, -1, 0), *rest])[1]


def remat(f, xs):
    return layers(jax.checkpoint(f), xs)


def named_remat(f, xs):
    policy = jax.checkpoint_policies.save_only_these_names(*jflash.RESIDUAL_NAMES)
    return lax.map(jax.checkpoint(f, policy=policy), xs)


def fill(f, xs):
    def step(i, buffers):
        return _write(buffers, f(_read(xs, i)), i)

    return lax.fori_loop(0, _count(xs), step, _buffers(f, xs))


def cond(f, xs):
    """Only every other step makes the call. The others hand the buffers on."""

    def call(i, buffers):
        return _write(buffers, f(_read(xs, i)), i)

    def step(i, buffers):
        return lax.cond(i % 2 == 0, functools.partial(call, i // 2), lambda x: x, buffers)

    return lax.fori_loop(0, 2 * _count(xs), step, _buffers(f, xs))


def in_place(f, xs, loop=lax.fori_loop):
    """Each result overwrites an input of its shape and dtype, if one is left."""
    inputs, of_inputs = jax.tree.flatten(xs)
    results, of_results = jax.tree.flatten(_buffers(f, xs))
    buffers, places = list(inputs), []
    for result in results:
        fitting = (i for i, x in enumerate(inputs) if x.shape == result.shape)
        free = [i for i in fitting if inputs[i].dtype == result.dtype and i not in places]
        places.append(free[0] if free else len(buffers))
        if not free:
            buffers.append(result)

    def step(i, buffers):
        values = jax.tree.leaves(f(of_inputs.unflatten(_read(buffers[: len(inputs)], i))))
        buffers = list(buffers)
        for place, value in zip(places, values, strict=True):
            buffers[place] = _write(buffers[place], value, i)
        return buffers

    buffers = loop(0, _count(xs), step, buffers)
    return of_results.unflatten(buffers[place] for place in places)


def donated(f, xs):
    """In place and unrolled, so at fixed offsets. `embed` donates the inputs."""

    def unrolled(start, stop, step, state):
        for i in range(start, stop):
            state = step(i, state)
        return state

    return in_place(f, xs, unrolled)


PROGRAMS = {
    "layers": layers,
    "map": lax.map,
    "fill": fill,
    "in_place": in_place,
    "cond": cond,
    "remat": remat,
    "named_remat": named_remat,
    "donated": donated,
    "vmap": lambda f, xs: jax.vmap(f)(xs),
}
#: Nothing is differentiated, the whole program is, or each call is inside it.
MODES = "inference", "grad_outside", "grad_inside"
#: Each pair of a program and a mode that differs from the others. vmap has tests of its own.
SURROUNDINGS = [
    (program, mode)
    for program in PROGRAMS
    for mode in MODES
    if program != "vmap" and (mode == "grad_outside" or "remat" not in program)
]


def embed(f, program, mode):
    """Puts `f(primals, fixed, shared)` in a program, under jit.

    The result takes `(primals, cotangents, fixed, shared)`, all stacked but the last. It returns
    the stacked results and the primals' gradients, which in inference are `()`.
    """
    surround = PROGRAMS[program]

    def pulled_back(function, primals, cotangents):
        results, pull_back = jax.vjp(function, primals)
        return results, *pull_back(cotangents)

    def whole(primals, cotangents, fixed, shared):
        def forward(primals):
            return surround(lambda x: f(*x, shared), (primals, fixed))

        def both_passes(x):
            primals, cotangents, fixed = x
            return pulled_back(lambda primals: f(primals, fixed, shared), primals, cotangents)

        if mode == "inference":
            return forward(primals), ()
        if mode == "grad_outside":
            return pulled_back(forward, primals, cotangents)
        return surround(both_passes, (primals, cotangents, fixed))

    return jax.jit(whole, donate_argnums=(0, 1) if program == "donated" else ())


@contextlib.contextmanager
def spare_donations():
    """Not every donated input has a result of its shape."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield


def stack(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


def run(function, arguments):
    """What `embed` made, as a tuple for each iteration: its results, and then its gradients."""
    own_buffers = jax.tree.map(jnp.array, arguments[:2])
    with spare_donations():
        results, gradients = jax.device_get(function(*own_buffers, *arguments[2:]))
    leaves, structure = jax.tree.flatten((*results, *gradients))
    return [structure.unflatten(own) for own in zip(*leaves, strict=True)]
