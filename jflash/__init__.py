"""Flash attention for JAX: exact, in linear memory, at kernel speed."""

from jflash import _stored, compat, masks, nn, sparse  # noqa: F401
from jflash._api.attention import attention
from jflash._api.explain import explain
from jflash._api.merge import merge
from jflash._api.paged import paged_attention
from jflash._api.patch import patch
from jflash._api.varlen import attention_varlen
from jflash._api.weights import weights
from jflash._cache.kv_cache import KVCache
from jflash._dispatch.residuals import RESIDUAL_NAMES
from jflash._parallel import context_parallel_attention
from jflash._ring import ring_attention
from jflash._ring.order import from_zigzag, to_zigzag

__all__ = [
    "RESIDUAL_NAMES",
    "KVCache",
    "attention",
    "attention_varlen",
    "compat",
    "context_parallel_attention",
    "explain",
    "from_zigzag",
    "masks",
    "merge",
    "nn",
    "paged_attention",
    "patch",
    "ring_attention",
    "sparse",
    "to_zigzag",
    "weights",
]
__version__ = "0.1.0"
