"""Llama in Flax nnx, on jflash's layer with a `KVCache`, and how to load its pretrained weights."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jflash
from examples import pretrained
from jflash.nn.nnx import MultiHeadAttention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXED = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "rope_interleaved": False,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The names and defaults are those of config.json."""

    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


@dataclasses.dataclass(frozen=True)
class Rotary:
    """RoPE, which turns the numbers i and i + H / 2 of a head by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nnx.Module):
    def __init__(self, config: Config, rotary: Rotary, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        width, hidden = config.hidden_size, config.intermediate_size
        self.attention_norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **common)
        self.attention = MultiHeadAttention(
            config.num_attention_heads,
            width,
            qkv_features=config.num_attention_heads * config.head_size,
            num_kv_heads=config.num_kv_heads,
            use_bias=False,
            rotary=rotary,
            **common,
        )
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **common)
        self.gate = nnx.Linear(width, hidden, use_bias=False, **common)
        self.up = nnx.Linear(width, hidden, use_bias=False, **common)
        self.down = nnx.Linear(hidden, width, use_bias=False, **common)

    def __call__(
        self, x: jax.Array, cache: jflash.KVCache, layer: jax.Array
    ) -> tuple[jax.Array, jflash.KVCache]:
        mixed, cache = self.attention(self.attention_norm(x), cache=cache, layer=layer)
        x += mixed
        normed = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed)), cache


class Llama(nnx.Module):
    def __init__(self, config: Config, rotary: Rotary, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        self.config = config
        sizes = config.vocab_size, config.hidden_size
        self.words = nnx.Embed(*sizes, **common)
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.blocks = jax.vmap(lambda key: Block(config, rotary, dtype, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, **common)
        self.head = None if config.tie_word_embeddings else nnx.Embed(*sizes, **common)

    def empty_cache(self, dtype: DTypeLike | None = None, **sizes: Any) -> jflash.KVCache:
        """`sizes` are those of `KVCache.create` that do not follow from the model."""
        return jflash.KVCache.create(
            layers=self.config.num_hidden_layers,
            num_kv_heads=self.config.num_kv_heads,
            head_size=self.config.head_size,
            dtype=self.words.embedding.dtype if dtype is None else dtype,
            stacked=True,
            **sizes,
        )

    def __call__(
        self, tokens: jax.Array, cache: jflash.KVCache
    ) -> tuple[jax.Array, jflash.KVCache]:
        """The features of the tokens for which the cache was extended, and the cache with them."""

        def block(carry: Any, numbered: tuple[Block, jax.Array]) -> tuple[Any, None]:
            (x, cache), (module, layer) = carry, numbered
            return module(x, cache, layer), None

        # A scan compiles one block, and not each of them.
        blocks = self.blocks, jnp.arange(self.config.num_hidden_layers)
        (x, cache), _ = jax.lax.scan(block, (self.words(tokens), cache), blocks)
        return self.norm(x), cache

    def logits(self, features: jax.Array) -> jax.Array:
        table = (self.words if self.head is None else self.head).embedding[...]
        return jnp.einsum("...d,vd->...v", features, table, preferred_element_type=jnp.float32)


def _rotary(settings: dict[str, Any], head_size: int) -> Rotary:
    """From config.json, where `rope_parameters` is the newer home of the other two."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ValueError("only a partial_rotary_factor of 1 is implemented")
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000.0))
    frequencies = float(theta) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Pairs that turn often within the original context keep their speed. The slow ones get
        # slower by the factor, and those in between get a blend.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ValueError(f"the rope_type is {kind!r}: only 'linear' and 'llama3' are implemented")
    return Rotary(tuple(frequencies.tolist()))


#: Where a checkpoint keeps the weights of each module.
_STORED_AS = {
    "words": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def _parameter(stored: dict[str, np.ndarray], path: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Takes the parameter at this path of a `Llama` out of `stored`."""

    def take(name: str, wanted: tuple[int, ...]) -> np.ndarray:
        if (array := stored.pop(f"{name}.weight")).shape != wanted:
            raise ValueError(f"{name}.weight is {array.shape}, not {wanted}")
        return array

    module = path[-2]
    if path[0] != "blocks":
        return take(_STORED_AS[module], shape)
    layers, *axes = shape
    # torch stores a kernel as [outputs, inputs], and gives the heads no axis of their own.
    if len(axes) == 3:
        axes = [axes[0] * axes[1], axes[2]] if module == "out" else [axes[0], axes[1] * axes[2]]
    names = (f"model.layers.{i}.{_STORED_AS[module]}" for i in range(layers))
    return np.stack([take(name, tuple(reversed(axes))).T for name in names]).reshape(shape)


def load(source: pretrained.Source = MODEL, dtype: DTypeLike = jnp.float32) -> Llama:
    """The model with its weights, from a name on the hub or a folder."""
    config = pretrained.config(source, Config, "llama", FIXED)
    settings = pretrained.settings(source, "config.json")
    try:
        rotary = _rotary(settings, config.head_size)
        abstract = nnx.eval_shape(lambda: Llama(config, rotary, jnp.dtype(dtype), nnx.Rngs(0)))
    except KeyError as error:
        raise ValueError(f"the config of '{source}' lacks {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"cannot follow the config of '{source}': {error}") from error

    graph, shapes = nnx.split(abstract)
    stored = pretrained.weights(source)
    try:
        state = nnx.map_state(
            lambda path, x: nnx.Param(jnp.asarray(_parameter(stored, path, x.shape), dtype)), shapes
        )
    except KeyError as error:
        raise ValueError(f"the weights of '{source}' lack {error}") from error
    except ValueError as error:
        raise ValueError(f"the weights of '{source}' do not fit its config: {error}") from error
    return nnx.merge(graph, state)
