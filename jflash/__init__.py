"""Flash attention for JAX: exact, in linear memory, at kernel speed."""

from jflash import compat, masks, sparse
from jflash._attention import attention
from jflash._autodiff import RESIDUAL_NAMES
from jflash._explain import explain
from jflash._merge import merge
from jflash._varlen import attention_varlen

__all__ = [
    "RESIDUAL_NAMES",
    "attention",
    "attention_varlen",
    "compat",
    "explain",
    "masks",
    "merge",
    "sparse",
]
__version__ = "0.1.0"
