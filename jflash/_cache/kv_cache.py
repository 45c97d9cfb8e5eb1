"""`KVCache`: its methods and their meaning. The ledger and the pools do the work."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jflash import _checks
from jflash._api.options import Floats, MaskLike
from jflash._api.paged import paged_attention
from jflash._cache import arguments, step, trees
from jflash._cache.ledger import NO_PAGE, Faults, Ledger, PageCopies, TokenMoves
from jflash._cache.pool import FirstColumns, Pool, rearranged, take
from jflash._checks import Integers
from jflash._jax.numbers import ceil_div
from jflash._problem.key_values import QUANTISED, TOO_MANY_SLOTS
from jflash._problem.spoiling import with_nan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """The keys and values of many sequences, in pages, for all layers of a model.

    Make one with `create`. It is a pytree whose shapes never change, and each method returns a new
    cache. Call them under `jax.jit` and donate the cache, so that they work in place. All integers
    that they take may be traced, so a serving loop compiles once.

    A *step* gives each sequence any number of new tokens. `extend` finds pages for them, once for
    all layers. Each layer then calls `write` and `attend`, or is one of `jflash.nn`'s, which do
    both. The step's tokens come in either of two shapes:

    - `[tokens, ...]` or `[1, tokens, ...]`: packed in the order of the sequences, then padding.
    - `[sequences, T, ...]`: a row for each, padded on the right. T = 1 decodes fastest.

    When pages or `max_length` run out, or a value is invalid, the method raises `ValueError`. Under
    `jax.jit` it *refuses* the sequences concerned, and serves the rest. A refused sequence keeps
    its tokens, and takes no more. Its output is NaN, and `refused` flags it, until `resume` or
    `release`. So no sequence goes on with tokens missing.

    Examples:
      >>> import functools, jax, jax.numpy as jnp, jflash
      >>> cache = jflash.KVCache.create(
      ...     sequences=3, max_length=256, pages=32, num_kv_heads=2, head_size=64, layers=2
      ... )
      >>> @functools.partial(jax.jit, donate_argnames="cache")
      ... def step(cache, x, counts):
      ...     cache = cache.extend(counts)
      ...     for layer in range(2):
      ...         cache = cache.write(x, x, layer=layer)
      ...         x = cache.attend(x, layer=layer)
      ...     return cache, x
      >>> x = jnp.ones((48, 2, 64), jnp.bfloat16)
      >>> cache, out = step(cache, x, jnp.array([40, 0, 5]))  # Two prompts, and 3 of padding.
      >>> cache, out = step(cache, x, jnp.array([1, 20, 1]))  # They decode, and a third joins.
      >>> print(cache.lengths, cache.refused.any(), cache.free_pages)
      [41 20  6] False 26
    """

    keys: tuple[Pool, ...]
    values: tuple[Pool, ...] | FirstColumns
    ledger: Ledger

    @classmethod
    def create(
        cls,
        *,
        sequences: int,
        max_length: int,
        pages: int,
        num_kv_heads: int,
        head_size: int,
        value_size: int | None = None,
        latent: bool = False,
        page_size: int = 16,
        layers: int = 1,
        stacked: bool = False,
        window: int | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        key_scale: Floats | None = None,
        value_scale: Floats | None = None,
        sharding: jax.NamedSharding | None = None,
    ) -> "KVCache":
        """An empty cache.

        Args:
          sequences: How many it can hold at once. They are numbered from 0.
          max_length: How long one may grow, which is rounded up to whole pages. It costs only 4
            bytes of table a page and sequence, so with a `window` it may be far beyond the pool.
          pages: How many each layer has, for all sequences together.
          num_kv_heads: K.
          head_size: H.
          value_size: Hv, by default H.
          latent: Whether the values are the keys' first `value_size` columns, as in multi-head
            latent attention. Only the keys are then stored, and `write` takes None as the value.
          page_size: The tokens in a page.
          layers: How many share the table. Layers with other heads or another window, as in a
            model that has local and global ones, need a cache of their own.
          stacked: Whether all layers share one array, so that `layer` may be traced. Use it for
            `lax.scan` over layers, with the cache in the carry. Without it, the layers share the
            whole of attention's schedule, which is a little faster.
          window: How many earlier tokens a query sees, as in `local_window_size=(window, None)`.
            `attend` applies it, and `extend` reuses the pages behind it.
          dtype: That of the queries, keys and values, which for a layer is the one that it computes
            in. Or `float8_e4m3fn`, `float8_e5m2` or `int8`, to which `write` rounds, with a float32
            scale for each token and head.
          key_scale: Fixed scales in place of those, which broadcast to [layers, K]. A key is
            divided by its scale, and then clipped to the dtype's range. With `int8`, each token
            keeps a copy of its scale, since only that can be NaN.
          value_scale: The same for the values. With `latent`, `key_scale` serves both.
          sharding: Of [pages, page size, K, H]. It may split only the heads.
        """
        sizes = {
            "sequences": sequences,
            "max_length": max_length,
            "pages": pages,
            "num_kv_heads": num_kv_heads,
            "head_size": head_size,
            "value_size": head_size if value_size is None else value_size,
            "page_size": page_size,
            "layers": layers,
        }
        sequences, max_length, pages, K, H, Hv, page_size, layers = (
            int(_checks.static_int(name, x, 1)) for name, x in sizes.items()
        )
        if latent := _checks.flag("latent", latent):
            arguments.check_latent(H, value_size, value_scale)
        window = None if window is None else int(_checks.static_int("window", window, 0))
        in_pool = layers if _checks.flag("stacked", stacked) else 1
        columns = ceil_div(max_length, page_size)
        for name, count in (("max_length", columns), ("pages", in_pool * pages)):
            if (slots := count * page_size) >= TOO_MANY_SLOTS:
                raise ValueError(f"{name} must make room for fewer than 2**30 tokens, got {slots}")
        dtype = arguments.pool_dtype(dtype)
        of_pages, of_scales, of_fixed, of_rest = arguments.shardings(sharding, K)

        def pools(name: str, given: Any, size: int) -> tuple[Pool, ...]:
            fixed = arguments.fixed_scales(name, given, dtype, (layers, K))
            shape = in_pool * pages, page_size, K
            has_scales = dtype in QUANTISED and (fixed is None or dtype == jnp.int8)
            # Donation needs a buffer for each leaf.
            parts = [
                None if fixed is None else fixed[i : i + in_pool].copy()
                for i in range(0, layers, in_pool)
            ]
            return tuple(
                Pool(
                    _filled((*shape, size), 0, dtype, of_pages),
                    _filled(shape, 1, jnp.float32, of_scales) if has_scales else None,
                    None if part is None else _placed(part, of_fixed),
                )
                for part in parts
            )

        ledger = Ledger(
            page_table=_filled((sequences, columns), NO_PAGE, jnp.int32, of_rest),
            lengths=_filled((sequences,), 0, jnp.int32, of_rest),
            starts=_filled((sequences,), 0, jnp.int32, of_rest),
            counts=_filled((sequences,), 0, jnp.int32, of_rest),
            refused=_filled((sequences,), False, bool, of_rest),
            pending=_filled((layers, sequences), False, bool, of_rest),
            pages=pages,
            page_size=page_size,
            window=window,
        )
        keys = pools("key_scale", key_scale, H)
        values = FirstColumns(Hv) if latent else pools("value_scale", value_scale, Hv)
        return cls(keys, values, ledger)

    @property
    def sequences(self) -> int:
        """How many it can hold at once."""
        return self.ledger.sequences

    @property
    def max_length(self) -> int:
        """How long a sequence may grow: what `create` was given, rounded up to whole pages."""
        return self.ledger.max_length

    @property
    def pages(self) -> int:
        """How many each layer has, in use or free."""
        return self.ledger.pages

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self.ledger.page_size

    @property
    def lengths(self) -> jax.Array:
        """int32 [sequences]: how many tokens each has, with those behind the window."""
        return self.ledger.lengths

    @property
    def refused(self) -> jax.Array:
        """bool [sequences]: which have been refused since they were last resumed or released."""
        return self.ledger.refused

    @property
    def free_pages(self) -> jax.Array:
        """int32 []: how many pages the next `extend` has to give."""
        return self.ledger.free_pages()

    def pages_needed(self, counts: Integers) -> jax.Array:
        """int32 [sequences]: how many free pages `extend(counts)` would take for each."""
        return self.ledger.pages_needed(arguments.per_sequence("counts", counts, self.ledger))

    def extend(self, counts: Integers) -> "KVCache":
        """Starts a step, by finding room for new tokens. Every layer must then `write` them.

        A sequence gets room for all its tokens, or is refused. Those that need the fewest pages are
        served first. A refused sequence's tokens keep their place among the packed ones.

        Args:
          counts: How many tokens each sequence gains, which may be none, or one int for all.
        """
        ledger, faults = self.ledger.extend(arguments.per_sequence("counts", counts, self.ledger))
        arguments.raise_known("extend", faults)
        return dataclasses.replace(self, ledger=ledger)

    def positions(self, shape: int | Sequence[int], mask: MaskLike | None = None) -> jax.Array:
        """Where the step's tokens stand in their sequences, for position embeddings.

        Args:
          shape: That of the step's tokens: `tokens`, or `(sequences, T)`.
          mask: That of the step. If it is or holds a `masks.Tree`, a draft stands at its depth.

        Returns:
          int32 of that shape, with 0 for padding.
        """
        sizes = shape if isinstance(shape, Sequence) else [shape]
        shape = tuple(int(_checks.static_int("shape", x, 0)) for x in sizes)
        return step.positions(self.ledger, arguments.token_shape("shape", shape, self.ledger), mask)

    def write(
        self, key: ArrayLike, value: ArrayLike | None, *, layer: Integers | None = None
    ) -> "KVCache":
        """Stores one layer's keys and values for the step.

        Args:
          key: [tokens, K, H] or [sequences, T, K, H]. Padding may hold anything.
          value: [tokens, K, Hv] or [sequences, T, K, Hv]. None in a cache of latents.
          layer: Its number, from 0. A cache of one layer needs none.
        """
        layer, number, within = self._find(layer)
        arguments.check_tokens("key", key, self.keys[number])
        shape = arguments.token_shape("key", np.shape(key)[:-2], self.ledger)
        values = self.values
        arguments.check_value(value, values[number] if isinstance(values, tuple) else None, shape)
        ledger, slots, faults = step.record_write(self.ledger, layer, shape)
        arguments.raise_known("write", faults)
        slots = _shifted(slots, within, self.pages * self.page_size)

        def written(pools: tuple[Pool, ...], x: Any) -> tuple[Pool, ...]:
            pool = pools[number].written(slots, x.reshape(slots.size, *x.shape[-2:]), within)
            return *pools[:number], pool, *pools[number + 1 :]

        keys = written(self.keys, key)
        return KVCache(
            keys, written(values, value) if isinstance(values, tuple) else values, ledger
        )

    def append(
        self, key: ArrayLike, value: ArrayLike | None, counts: Integers | None = None
    ) -> "KVCache":
        """`extend` and then `write`, for a cache of one layer.

        Args:
          key: As for `write`.
          value: As for `write`.
          counts: As for `extend`. For keys in rows, the default is all T tokens of each.
        """
        if self.ledger.layers > 1:
            raise TypeError("append is for one layer. Call extend once, and write for each layer")
        if counts is None:
            arguments.check_tokens("key", key, self.keys[0])
            shape = arguments.token_shape("key", np.shape(key)[:-2], self.ledger)
            if not step.is_in_rows(self.ledger, shape) and self.sequences > 1:
                raise TypeError("counts must say how many of the packed tokens each sequence has")
            counts = shape[-1]
        return self.extend(counts).write(key, value)

    def attend(self, query: ArrayLike, *, layer: Integers | None = None, **options: Any) -> Any:
        """Attention from the step's tokens to their sequences, once the layer has written them.

        Args:
          query: [tokens, N, H] or [sequences, T, N, H].
          layer: As for `write`.
          **options: Those of `jflash.paged_attention`, apart from `value_size` and the scales of 8
            bits. It is causal by default. A `local_window_size` may be narrower than the cache's
            window. A `masks.Tree` cannot be combined with a window or ALiBi.

        Returns:
          The output, shaped like the query with a head size of Hv. With `return_residual=True`,
          also lse. The output is 0 for padding, and NaN for a refused sequence.
        """
        layer, number, within = self._find(layer)
        _checks.check_float_array("query", query)
        query = jnp.asarray(query)
        shape = arguments.token_shape("query", query.shape[:-2], self.ledger)
        options, is_too_wide = arguments.for_attention(options, self.ledger.window)
        trees.check_reads_no_distance(options)
        lengths, is_wrong, faults = step.check_read(self.ledger, layer, shape)
        arguments.raise_known("attend", faults)

        placement = step.place(self.ledger, shape)
        is_in_rows = step.is_in_rows(self.ledger, shape)
        is_decoding = is_in_rows and shape[-1] == 1
        to_rows = None
        query = query.reshape(math.prod(shape), *query.shape[-2:])
        if is_in_rows and not is_decoding and self.sequences > 1:
            to_packed, to_rows = step.packing(placement, shape[-1])
            query = take(query, to_packed)
        keys = self.keys[number]
        value_pages = value_scale = value_size = None
        if isinstance(self.values, FirstColumns):
            value_size = self.values.size
        else:
            values = self.values[number]
            value_pages, value_scale = values.pages, values.scale_of(within)
        results = paged_attention(
            query,
            keys.pages,
            value_pages,
            _shifted(self.ledger.page_table, within, self.pages),
            lengths,
            None if is_decoding else placement.boundaries,
            key_scale=keys.scale_of(within),
            value_scale=value_scale,
            value_size=value_size,
            **options,
        )

        def as_given(x: jax.Array) -> jax.Array:
            x = x if to_rows is None else take(x, to_rows)
            return with_nan(x, is_wrong | is_too_wide).reshape(*shape, *x.shape[1:])

        return jax.tree.map(as_given, results)

    def accept(self, counts: Integers, path: Integers | None = None) -> "KVCache":
        """Keeps only some of the step's tokens, such as the drafts that a model has verified.

        Args:
          counts: How many each sequence keeps, or one int for all that have tokens in the step. A
            refused one's is ignored.
          path: Which those are, if not the first: [sequences, D] or [D], of rising numbers among
            the step's tokens, such as a path through a `masks.Tree`. They move together. Entries
            past a sequence's count may hold anything. To keep more than D tokens, as of a prompt in
            the same step, give 0 to D - 1.
        """
        has_tokens = self.ledger.lengths > self.ledger.starts
        kept = arguments.per_sequence("counts", counts, self.ledger, among=has_tokens)
        ledger, copies, moves, faults = self.ledger.accept(kept, arguments.path(path, self.ledger))
        return self._rearranged("accept", ledger, faults, copies, moves)

    def truncate(self, lengths: Integers) -> "KVCache":
        """Cuts each sequence to its first tokens, across any number of steps.

        With a window, the pages that the next query would see must not have been reused. To be
        sure of that, make the cache's window wider than attention's by the most that you cut.

        Args:
          lengths: How many each sequence keeps, or one int for all.
        """
        lengths = arguments.per_sequence("lengths", lengths, self.ledger)
        itself = jnp.arange(self.sequences, dtype=jnp.int32)
        ledger, copies, faults = self.ledger.share(itself, lengths, itself >= 0)
        return self._rearranged("truncate", ledger, faults, copies)

    def share(
        self, source: Integers, target: Integers, length: Integers | None = None
    ) -> "KVCache":
        """Makes a sequence start as another does, in place of what it held.

        They share the full pages, which are freed when the last holder lets go. A partly filled
        page is copied, and so takes a free one. With lists, all sources are read before any target
        changes, so one call can reorder the beams of a search. A target is refused if its source
        is.

        Args:
          source: A sequence's number, or a list of them.
          target: The same. Each may occur once, and -1 is none.
          length: How many of the source's tokens to take. The default is all.
        """
        sources, lengths, is_target, wrong = arguments.sharing(source, target, length, self.ledger)
        ledger, copies, faults = self.ledger.share(sources, lengths, is_target)
        return self._rearranged("share", ledger.refusing(wrong), wrong | faults, copies)

    def release(self, sequences: Integers) -> "KVCache":
        """Empties sequences, and frees the pages that no other holds.

        Args:
          sequences: A number, a list of numbers in which -1 is none, or a boolean for each.
        """
        chosen, faults = arguments.chosen(sequences, self.ledger)
        return dataclasses.replace(self, ledger=self.ledger.release(chosen).refusing(faults))

    def resume(self, sequences: Integers) -> "KVCache":
        """Lets refused sequences take tokens again. Each goes on from its entry in `lengths`.

        Args:
          sequences: As for `release`, such as `cache.refused`.
        """
        chosen, wrong = arguments.chosen(sequences, self.ledger)
        ledger, faults = self.ledger.resume(chosen)
        arguments.raise_known("resume", faults)
        return dataclasses.replace(self, ledger=ledger.refusing(wrong))

    def __repr__(self) -> str:
        if not isinstance(self.ledger.page_table, _checks.ARRAY_TYPES):  # Any leaves may stand in.
            return f"KVCache({self.keys}, {self.values}, {self.ledger})"
        names = "sequences", "max_length", "pages", "page_size", "layers", "window"
        sizes = ", ".join(f"{name}={getattr(self.ledger, name)}" for name in names)
        latent = ", latent=True" * isinstance(self.values, FirstColumns)
        return f"KVCache({sizes}, dtype={self.keys[0].pages.dtype}{latent})"

    def _find(self, layer: Any) -> tuple[Any, int, Any]:
        """The layer's number, its pool's, and its number within that pool."""
        is_stacked = len(self.keys) == 1
        layer = arguments.layer(layer, self.ledger, is_stacked)
        if not is_stacked or self.ledger.layers == 1:
            return layer, layer if isinstance(layer, int) else 0, 0
        return layer, 0, layer if isinstance(layer, int) else layer.clip(0, self.ledger.layers - 1)

    def _rearranged(
        self,
        method: str,
        ledger: Ledger,
        faults: Faults,
        copies: PageCopies,
        moves: TokenMoves | None = None,
    ) -> "KVCache":
        arguments.raise_known(method, faults)
        keys, values = rearranged((self.keys, self.values), copies, moves, ledger.pages)
        return KVCache(keys, values, ledger)


def _shifted(places: jax.Array, layer: Any, in_layer: int) -> jax.Array:
    """Pages or slots of a pool's first layer, as those of another. Negative ones are none."""
    if isinstance(layer, int) and layer == 0:
        return places
    return jnp.where(places < 0, places, places + layer * in_layer)


def _filled(shape: tuple[int, ...], value: int, dtype: Any, sharding: Any) -> jax.Array:
    filled = jnp.full(shape, value, dtype, device=sharding)  # Under jit, it ignores the device.
    return _placed(filled, sharding)


def _placed(x: jax.Array, sharding: Any) -> jax.Array:
    if sharding is None:
        return x
    if _checks.is_concrete(x) or sharding.mesh.explicit_axes:
        return jax.device_put(x, sharding)
    return jax.lax.with_sharding_constraint(x, sharding)
