"""Which kernels run the block-sparse operations: Triton's on an NVIDIA GPU, and else XLA's."""

import dataclasses
from typing import Protocol

import jax
from jax.typing import DTypeLike

from jflash._backends.base import Device
from jflash._backends.triton import Triton, cannot_compile, missing_package
from jflash._dispatch.choose import cannot_export, cannot_tell, warn_of_xla
from jflash._dispatch.devices import ANY_HOPPER, Undecided
from jflash.sparse import _xla
from jflash.sparse._problem import SoftmaxGradients, SparseProduct, SparseSoftmax


class SparseBackend(Protocol):
    """The kernels for one device. It is hashable, and gets no size that is zero."""

    @property
    def device(self) -> Device: ...

    def product(self, problem: SparseProduct) -> jax.Array: ...

    def softmax(self, problem: SparseSoftmax) -> jax.Array: ...

    def softmax_backward(self, problem: SparseSoftmax, d_result: jax.Array) -> SoftmaxGradients: ...

    def softmax_tangent(self, problem: SparseSoftmax, d_blocks: jax.Array) -> jax.Array:
        """For a tangent of the blocks, which may hold anything where the weight is 0."""


@dataclasses.dataclass(frozen=True)
class SparseXla:
    """The kernels in plain JAX, which run anywhere and which JAX can differentiate."""

    device: Device

    def product(self, problem: SparseProduct) -> jax.Array:
        return _xla.product(problem, at_once=2**19 if self.device.platform == "cpu" else 2**26)

    def softmax(self, problem: SparseSoftmax) -> jax.Array:
        return _xla.softmax(problem)

    def softmax_backward(self, problem: SparseSoftmax, d_result: jax.Array) -> SoftmaxGradients:
        return _xla.softmax_backward(problem, d_result)

    def softmax_tangent(self, problem: SparseSoftmax, d_blocks: jax.Array) -> jax.Array:
        return _xla.softmax_tangent(problem, d_blocks)


@dataclasses.dataclass(frozen=True)
class SparseTriton:
    """The Triton kernels. Each method imports its own, so that `import jflash` loads no Triton."""

    device: Device

    def product(self, problem: SparseProduct) -> jax.Array:
        from jflash.sparse._triton.products import product

        return product(problem, self.device)

    def softmax(self, problem: SparseSoftmax) -> jax.Array:
        from jflash.sparse._triton.softmax import softmax

        return softmax(problem, self.device)

    def softmax_backward(self, problem: SparseSoftmax, d_result: jax.Array) -> SoftmaxGradients:
        from jflash.sparse._triton.softmax import softmax_backward

        return softmax_backward(problem, d_result, self.device)

    def softmax_tangent(self, problem: SparseSoftmax, d_blocks: jax.Array) -> jax.Array:
        from jflash.sparse._triton.softmax import softmax_tangent

        return softmax_tangent(problem, d_blocks, self.device)


def choose_sparse(dtype: DTypeLike, device: Device, is_exported: bool) -> SparseBackend:
    card = ANY_HOPPER if isinstance(device, Undecided) else device
    reason = cannot_compile(card, dtype, "the data") or missing_package()
    reason = reason or cannot_export(Triton, is_exported)
    if reason is None:
        if isinstance(device, Undecided):
            raise cannot_tell(device)
        return SparseTriton(device)
    if device.platform == "gpu":
        warn_of_xla(f"triton cannot serve: {reason}")
    return SparseXla(device)
