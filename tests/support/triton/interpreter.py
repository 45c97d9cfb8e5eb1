"""Runs the Triton back end on a CPU, in Triton's interpreter.

`TRITON_INTERPRET` would make all kernels of the process interpreted. This switches for a while, and
adds what the interpreter lacks: NumPy buffers, small floats, TF32, PTX, and a check of addresses.
"""

import contextlib
import dataclasses
import functools
import math
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from jflash._backends.triton import elementwise, launch, tables, tile
from jflash._jax import kernel_call
from tests.support.interpreting import called_in_place

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
#: XLA may run independent kernels on several threads, and the switch is global.
_ONE_AT_A_TIME = threading.Lock()
_FLOATS = {"bf16": jnp.bfloat16, "fp8e4nv": jnp.float8_e4m3fn, "fp8e5": jnp.float8_e5m2}
_TF32 = np.uint32(0xFFFFE000)


class Buffer:
    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def unwrapped(x):
    x = x.value if isinstance(x, tl.constexpr) else x
    return getattr(x, "_make", tuple)(map(unwrapped, x)) if isinstance(x, tuple) else x


def triton_call(*inputs, kernel, out_shape, grid, zeroed_outputs, input_output_aliases, **options):
    constants = {name: unwrapped(x) for name, x in options.items() if name in kernel.arg_names}

    def run(*inputs):
        # What a kernel fails to write stays NaN.
        outputs = [np.full(x.shape, -1, f"i{x.dtype.itemsize}").view(x.dtype) for x in out_shape]
        for place in zeroed_outputs:
            outputs[place][...] = 0
        for source, place in input_output_aliases.items():
            outputs[place][...] = inputs[source]
        arrays = [*(np.array(x, order="C") for x in inputs), *outputs]
        with _ONE_AT_A_TIME, _switched(arrays), np.errstate(all="ignore"):
            interpreter.InterpretedFunction(kernel.fn)[grid](*map(Buffer, arrays), **constants)
        return outputs

    return jax.pure_callback(run, out_shape, *inputs)


def _call(kernel, *arguments, **options):
    return _rewritten(kernel.fn)(*arguments, **options)


@functools.cache
def _rewritten(function):
    stand_ins = {tile.tanh.fn: _tanh, tile.rounded.fn: _rounded, tile.fenced.fn: lambda x: x}
    stand_ins[elementwise.from_library.fn] = _from_library
    stand_ins[tables.load_in_place.fn] = lambda pointers: tl.load(pointers)
    return stand_ins.get(function) or interpreter.InterpretedFunction(function).rewrite()


def _tanh(x, _):
    return tl.tensor(Handle(np.tanh(x.handle.data), x.dtype), x.type)


def _from_library(name, x, y):
    data = x.handle.data.astype(np.float64)
    if name.startswith("to "):
        limits = np.iinfo(name.removeprefix("to "))
        data = np.nan_to_num(data).clip(limits.min, limits.max).astype(limits.dtype)
    elif name == "pow":
        x, y = tl.broadcast(x, y)
        data = (x.handle.data ** y.handle.data.astype(np.float64)).astype("f4")
    else:
        others = {"erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x)}
        data = (others.get(name) or getattr(np, name))(data).astype("f4")
    kind = getattr(tl, data.dtype.name)
    return tl.tensor(Handle(data, kind), tl.block_type(kind, x.shape) if x.shape else kind)


def _rounded(x, dtype):
    if not dtype.is_fp32():
        return x.to(dtype).to(tl.float32)
    bits = (x.handle.data.view("u4") + 0x1000) & _TF32
    return tl.tensor(Handle(bits.view("f4"), x.dtype), x.type)


def _dot(self, a, b, total, precision, _):
    operands = [x.data.astype(np.float32) for x in (a, b)]
    if precision.name == "TF32" and a.dtype.is_fp32():  # The tensor cores cut off 13 bits.
        operands = [(x.view("u4") & _TF32).view("f4") for x in operands]
    # The wide sum does not depend on the order of the operands, and neither does a GPU's.
    # Nor does a GPU's depend on how a head is cut into chunks, whose widths are multiples of 64.
    (left, right), total = operands, total.data
    for i in range(0, left.shape[-1], 64):
        part = np.matmul(left[..., i : i + 64], right[..., i : i + 64, :], dtype=np.float64)
        total = part.astype("f4") + total
    return Handle(total, tl.float32)


def _fma(self, x, y, z):
    return Handle((x.data.astype(np.float64) * y.data + z.data).astype("f4"), tl.float32)


@contextlib.contextmanager
def _switched(arrays):
    spans = sorted((x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays if x.size)
    starts, ends = np.array([(0, 0), *spans], np.uint64).T

    def checked(name, pointers_at, mask_at):
        def access(self, *arguments, usual=getattr(Builder, name)):  # noqa: B008
            pointers, mask = arguments[pointers_at].data, arguments[mask_at].data
            # A scalar's comparison becomes integers when it is broadcast.
            pointers = pointers[np.broadcast_to(mask != 0, pointers.shape)]
            assert (pointers < ends[np.searchsorted(starts, pointers, "right") - 1]).all(), name
            return usual(self, *arguments)

        return {name: access}

    def np_dtype(kind, usual=interpreter._get_np_dtype):
        name = kind.scalar.name
        return np.dtype(_FLOATS[name]) if name in _FLOATS else usual(kind)

    def cast(_, x, kind, rounding=None):
        return Handle(x.data.astype(np_dtype(kind)), kind.scalar)

    def patch_tensor(tensor, scope, usual=interpreter._patch_lang_tensor):
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    options = interpreter.interpreter_builder.options
    precisions = (*options.allowed_dot_input_precisions, "bf16x6")
    with (
        mock.patch.object(triton.JITFunction, "__call__", _call),
        mock.patch.multiple(interpreter, _get_np_dtype=np_dtype, _patch_lang_tensor=patch_tensor),
        mock.patch.multiple(
            interpreter.GridExecutor,
            _init_args_hst=lambda _, args, kwargs: (args, kwargs),
            _restore_args_dev=lambda *_: None,
        ),
        mock.patch.multiple(
            Builder,
            create_dot=_dot,
            create_fma=_fma,
            cast_impl=cast,
            create_fp_to_fp=cast,
            get_bf16=lambda _, x: Handle(np.array([x], jnp.bfloat16), tl.bfloat16),
            create=True,
            **checked("create_masked_load", 0, 1),
            **checked("create_masked_store", 0, 2),
            **checked("create_atomic_rmw", 1, 3),
        ),
        mock.patch.object(
            interpreter.interpreter_builder,
            "options",
            dataclasses.replace(
                options, allowed_dot_input_precisions=precisions, sanitize_overflow=False
            ),
        ),
    ):
        scope = interpreter._patch_lang(tl.standard.sum.fn)  # For Triton's own functions.
        try:
            yield
        finally:
            scope.restore()


@contextlib.contextmanager
def interpreted():
    with (
        mock.patch.object(launch, "bridge", return_value=mock.Mock(triton_call=triton_call)),
        mock.patch.object(kernel_call._KernelCall, "__call__", called_in_place),
    ):
        yield
