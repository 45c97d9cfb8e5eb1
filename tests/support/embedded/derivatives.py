"""Puts a derivative of attention inside a program, or around it."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.derivatives import oracle, ways
from tests.support.embedded import attention
from tests.support.embedded.programs import PROGRAMS, spare_donations, stack


def places(way):
    """The whole program is differentiated, or each call in it is.

    Or the derivative goes "across": each call pushes its tangents forward, and the gradient is that
    of the whole program.
    """
    return "outside", "inside", *["across"] * (way in (ways.meanflow, ways.reverse_over_forward))


def samples(way, dtype, shape, options, along=None, count=3):
    """One for each iteration, with NaN in all padding."""
    each = enumerate(attention.iterations(dtype, shape, options, count))
    return [oracle.sample(way, *x, along, seed=i).with_padding(np.nan) for i, x in each]


def prepare(each, program, place, **more):
    """The jitted program and its arguments. All iterations share the mask, and nothing else."""
    way, attend, surround = each[0].way, each[0].attend, PROGRAMS[program]
    options, traced = oracle.as_given(each[0], **more)
    shared = {"mask": traced["mask"]} if "mask" in traced else {}

    def fixed(sample):
        _, traced = oracle.as_given(sample)
        return sample.constants(), {name: x for name, x in traced.items() if name != "mask"}

    def whole(operands, fixed, shared):
        def call(constants, traced):
            return oracle.function(attend, constants, **(options | traced | shared))

        def every_call(arrays):
            return surround(lambda x: call(*x[1])(x[0]), (arrays, fixed))

        def each_pushes(_, arrays, tangents):
            own = (arrays, {x: tangents[x] for x in arrays if x in tangents}), fixed
            return surround(lambda x: ways.push_forward(call(*x[1]), *x[0]), own)

        if place == "inside":
            return surround(lambda x: way(call(*x[1]), *x[0]), (operands, fixed))
        return way(every_call, *operands, **{"push": each_pushes} if place == "across" else {})

    function = jax.jit(whole, donate_argnums=0 if program == "donated" else ())
    return function, (stack(x.operands() for x in each), stack(map(fixed, each)), shared)


def run(function, arguments):
    """The `Derivatives` of each iteration."""
    with spare_donations():
        found = function(jax.tree.map(jnp.array, arguments[0]), *arguments[1:])
    leaves, structure = jax.tree.flatten(jax.device_get(found))
    return [structure.unflatten(own) for own in zip(*leaves, strict=True)]
