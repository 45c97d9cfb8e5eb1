"""A back end that serves only some passes, or only some masks, joins by one entry in a list."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash._backends.base import Backend, Device, Pass
from jflash._backends.xla import Xla
from jflash._dispatch import choose, devices
from jflash._selfcheck.reference import reference
from jflash.masks import Segments
from tests.support.oracle import assert_close, draw

INPUTS = draw(jnp.float32, T=24)
EXACT = reference(*INPUTS[:4], is_causal=True)


@pytest.fixture
def traced(monkeypatch):
    """The problems that a forward-only back end, first in the list, has been given."""
    problems = []

    @dataclasses.dataclass(frozen=True)
    class Inference(Backend):
        name = "inference"

        def unsupported(self, problem, which):
            if not problem.visibility.has_only_ranges():
                return "it takes only ranges"
            return None if which is Pass.FORWARD else f"it has no {which.value} pass"

        def tile(self, problem):
            return Xla(self.device).tile(problem)

        def forward(self, problem):
            problems.append(problem)
            return Xla(self.device).forward(problem)

    monkeypatch.setattr(choose, "BACKENDS", (Inference, Xla))
    monkeypatch.setattr(choose, "_warned_about", set())
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "a GPU"))
    return problems


def attend(query, **options):
    return jflash.attention(query, INPUTS.key, INPUTS.value, is_causal=True, **options)


def d_query(**options):
    return jax.vjp(lambda x: attend(x, **options), INPUTS.query)[1](INPUTS[3])[0]


@pytest.mark.parametrize("name", [None, "inference"])
def test_it_serves_inference(name, traced):
    with warnings.catch_warnings(action="error"):
        assert_close(attend(INPUTS.query, implementation=name), EXACT.out, jnp.float32)
    assert len(traced) == 1
    assert jflash.explain(*INPUTS[:3]).implementation == "inference"


def test_a_gradient_falls_to_xla_for_both_passes(traced):
    with pytest.warns(UserWarning, match="inference cannot serve: it has no backward pass"):
        assert_close(d_query(), EXACT.d_query, jnp.float32)
    assert not traced


def test_a_gradient_raises_if_it_was_named(traced):
    with pytest.raises(ValueError, match=r"'inference' cannot serve.*no backward pass"):
        d_query(implementation="inference")


def test_it_sees_the_mask(traced):
    report = jflash.explain(*INPUTS[:3], mask=Segments(jnp.arange(24) // 8))
    assert (report.implementation, report.rejected) == (
        "xla",
        {"inference": "it takes only ranges"},
    )


def test_it_gets_no_term_that_it_does_not_name(traced):
    report = jflash.explain(*INPUTS[:3], logits_soft_cap=5.0)
    assert (report.implementation, report.rejected) == (
        "xla",
        {"inference": "it takes no soft_cap"},
    )


def test_a_tangent_comes_from_the_first_that_makes_one(traced, monkeypatch):
    served = []

    @dataclasses.dataclass(frozen=True)
    class Tangents(Xla):
        name = "tangents"

        def forward(self, problem):
            served.append(self.is_differentiable)
            return super().forward(problem)

    def tangent(**options):
        return jax.jvp(lambda x: attend(x, forward_mode=True, **options), INPUTS[:1], INPUTS[:1])[1]

    monkeypatch.setattr(choose, "BACKENDS", (choose.BACKENDS[0], Tangents, Xla))
    product = jnp.vdot(tangent(), INPUTS[3])
    assert sorted(served) == [False, True]
    assert product == pytest.approx((EXACT.d_query * INPUTS.query).sum(), rel=1e-4)
