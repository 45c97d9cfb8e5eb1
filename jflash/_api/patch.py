"""`patch`: turns `jax.nn.dot_product_attention` into `jax_nn.attend`, and back.

Libraries may hold that function under any name, so it stays the same object, and its code changes.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import jax

from jflash._api import jax_nn

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

#: A part of the key of each of JAX's caches: whether the patch is on, and that state's generation.
_context = jax.make_user_context((False, 0))
_generations = {False: 0, True: 0}
_active: set["Patch"] = set()
_lock = threading.RLock()


class Patch:
    """What `patch` returns. Leaving it as a context manager calls `undo`."""

    def undo(self) -> None:
        """Ends this patch. `jax.nn` is JAX's own again once all patches have ended."""
        with _lock:
            _active.discard(self)
            _switch()

    def __enter__(self) -> Self:
        with _lock:
            _active.add(self)
            _switch()
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """As a decorator, it holds only during each call of the function."""
        self.undo()

        @functools.wraps(function)
        def patched(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with patch():
                return function(*arguments, **keywords)

        return patched


def patch() -> Patch:
    """Makes `jax.nn.dot_product_attention` run jflash, for code that you cannot edit.

    The function keeps its arguments, its errors and its results, and uses the fastest back end
    whatever `implementation` it is given. The patch takes effect at once, in all threads, and under
    every name that the function was imported by. JAX keeps the traces that were made with it apart
    from those without, so a jitted function is compiled once for each.

    Returns:
      A context manager, which undoes the patch on exit. Without `with`, its `undo()` does that.
      It can also decorate a function, and then holds during that function's calls.

    Examples:
      >>> import jax, jax.numpy as jnp, jflash
      >>> x = jnp.ones((2, 128, 8, 64))
      >>> with jflash.patch():
      ...     jax.nn.dot_product_attention(x, x, x, implementation="cudnn").shape
      (2, 128, 8, 64)
    """
    return Patch().__enter__()


def _switch() -> None:
    is_on, was_on = bool(_active), _context.get_global()[0]
    if is_on == was_on:
        return
    jax_nn.FUNCTION.__code__ = (_redirect if is_on else jax_nn.original).__code__
    _context.set_global((is_on, _generations[is_on]))
    if _is_jax_busy_elsewhere():
        # A trace that is under way goes on in the new state, but is stored under the old one's key.
        _generations[was_on] += 1


def _is_jax_busy_elsewhere() -> bool:
    stacks = (
        top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    )
    frames = (frame for top in stacks for frame, _ in traceback.walk_stack(top))
    return any(frame.f_globals.get("__name__", "").startswith("jax.") for frame in frames)


def _redirect(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    *,
    scale: Any,
    is_causal: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
    local_window_size: Any,
    implementation: Any,
    return_residual: Any,
) -> Any:
    """This code runs with the defaults and the global names of JAX's function."""
    arguments = dict(locals())
    from jflash._api.jax_nn import attend

    return attend(**arguments)
