"""Tells whether a program for a GPU fell back to XLA, by the warning that users get."""

import contextlib
import warnings
from unittest import mock

import jax

from jflash._dispatch import choose


@contextlib.contextmanager
def reasons():
    """Gives a list, which afterwards holds these warnings. It forgets those given before."""
    found = []
    with mock.patch.object(choose, "_warned_about", set()), warnings.catch_warnings():
        warnings.filterwarnings("always", "jflash runs its slow XLA back end")
        show = warnings.showwarning

        def record(message, *rest):
            if "slow XLA back end" in str(message):
                found.append(str(message))
            else:
                show(message, *rest)

        warnings.showwarning = record
        yield found


@contextlib.contextmanager
def expected(stays_on_xla, implementation=None):
    """Around the lowering of a program. Only a GPU warns, and not if XLA is asked for."""
    with reasons() as found:
        yield
    is_due = stays_on_xla and implementation != "xla" and jax.default_backend() == "gpu"
    assert bool(found) == is_due, found or "jflash gave no warning of its slow XLA back end"
