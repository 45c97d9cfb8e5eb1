"""Which pages each sequence holds. All layers of a cache share this record.

The table alone says who holds a page. Reference counts and the free list are computed from it, so
they cannot drift. Sequences share only full pages: whatever would leave a shared page partly filled
copies it at once. Appending, which happens at every step, therefore never copies.

A method that finds a fault leaves that sequence's tokens as they are, and marks it as refused.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jflash._jax.numbers import ceil_div
from jflash._jax.opaque import opaque

#: In the table.
NO_PAGE = -1
#: For each error message, flags for the sequences of which it is true.
Faults: TypeAlias = dict[str, jax.Array]

_STATIC = {"static": True}
_OUT_OF_PAGES = "the cache has too few free pages: release a sequence, or make it with more pages"
_UNWRITTEN = "the last step's tokens were not written to every layer"


class PageCopies(NamedTuple):
    """The first `total` pages of `sources` must be copied to those of `targets`."""

    sources: jax.Array
    targets: jax.Array
    total: jax.Array


class TokenMoves(NamedTuple):
    """The tokens in the slots `sources` must move to `targets`, except where those are negative."""

    sources: jax.Array
    targets: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ledger:
    """A *step* is the tokens that the last `extend` made room for.

    Attributes:
      page_table: [sequences, columns]. Column c has the positions from c * page_size on.
      lengths: [sequences], with the step's tokens.
      starts: [sequences], without them.
      counts: [sequences]. How many of the step's tokens each has, even if it was refused.
      refused: [sequences], flags.
      pending: [layers, sequences], flags for where the step has yet to be written.
      pages: How many each layer has.
      window: How many earlier tokens a query sees, or None for all.
    """

    page_table: jax.Array
    lengths: jax.Array
    starts: jax.Array
    counts: jax.Array
    refused: jax.Array
    pending: jax.Array
    pages: int = dataclasses.field(metadata=_STATIC)
    page_size: int = dataclasses.field(metadata=_STATIC)
    window: int | None = dataclasses.field(metadata=_STATIC)

    @property
    def sequences(self) -> int:
        return self.page_table.shape[0]

    @property
    def layers(self) -> int:
        return self.pending.shape[0]

    @property
    def max_length(self) -> int:
        return self.page_table.shape[1] * self.page_size

    def has_step(self) -> jax.Array:
        """Flags for the sequences that end in all their tokens of the step, and have some."""
        return (self.counts > 0) & (self.lengths == self.starts + self.counts)

    def slots(self, sequence: jax.Array, position: jax.Array) -> jax.Array:
        """Where tokens are stored, as page * page_size + the place in the page."""
        page = self.page_table.at[sequence, position // self.page_size].get(mode="clip")
        return page * self.page_size + position % self.page_size

    @jax.jit
    def free_pages(self) -> jax.Array:
        table = self._rolled_back()[0]._without_unseen_pages().page_table
        return (self._references(table) == 0).sum(dtype=jnp.int32)

    @jax.jit
    def pages_needed(self, counts: jax.Array) -> jax.Array:
        lengths = self._rolled_back()[0].lengths
        room = opaque(-lengths) % self.page_size
        return opaque(opaque(counts.clip(0) - room) - 1) // self.page_size + 1

    @jax.jit
    def extend(self, counts: jax.Array) -> tuple["Ledger", Faults]:
        ledger, faults = self._settled()
        ledger = ledger._without_unseen_pages()
        has_tokens = counts > 0
        faults |= {
            "it was refused earlier: resume or release it": self.refused & has_tokens,
            # No packed token after a negative count has a known place.
            "counts cannot be negative": jnp.cumsum(counts < 0) > 0,
            f"a sequence cannot pass the cache's max_length, {self.max_length}": (
                counts > opaque(self.max_length - ledger.lengths)
            ),
        }
        is_valid = ~any_of(faults)
        needs = jnp.where(is_valid, ledger.pages_needed(counts), 0)
        is_served, first_rank, free_list = self._allot(needs, self._references(ledger.page_table))
        faults[_OUT_OF_PAGES] = ~is_served

        lengths = ledger.lengths + jnp.where(is_valid & is_served, counts, 0)
        first_column = ceil_div(ledger.lengths, self.page_size)[:, None]
        is_new = self._holding(0, lengths) & (self._columns() >= first_column)
        rank = opaque(first_rank[:, None] + self._columns() - first_column)
        extended = dataclasses.replace(
            ledger,
            page_table=jnp.where(is_new, free_list.at[rank].get(mode="clip"), ledger.page_table),
            lengths=lengths,
            starts=ledger.lengths,
            counts=counts.clip(0),
            pending=jnp.ones_like(self.pending),
        )
        return extended.refusing(faults), faults

    @jax.jit
    def release(self, chosen: jax.Array) -> "Ledger":
        return dataclasses.replace(
            self,
            page_table=jnp.where(chosen[:, None], NO_PAGE, self.page_table),
            lengths=jnp.where(chosen, 0, self.lengths),
            starts=jnp.where(chosen, 0, self.starts),
            refused=self.refused & ~chosen,
        )

    @jax.jit
    def resume(self, chosen: jax.Array) -> tuple["Ledger", Faults]:
        ledger, faults = self._settled()
        return dataclasses.replace(ledger, refused=self.refused & ~chosen).refusing(faults), faults

    @jax.jit
    def share(
        self, sources: jax.Array, lengths: jax.Array | None, is_target: jax.Array
    ) -> tuple["Ledger", PageCopies, Faults]:
        """Each target becomes the first `lengths` tokens of its source, which may be itself."""
        ledger, faults = self._settled()
        whole = ledger.lengths[sources]
        lengths = whole if lengths is None else lengths
        is_outside = (lengths < 0) | (lengths > whole)
        lengths = lengths.clip(0, whole)
        table = ledger.page_table[sources]
        is_seen = self._holding(self._first_seen(lengths), lengths)
        faults |= {
            "length must lie between 0 and the number of tokens held": is_target & is_outside,
            "the pages that this length needs lay behind the window, and were reused": (
                is_target & (is_seen & (table == NO_PAGE)).any(1)
            ),
        }
        is_target &= ~any_of(faults)
        changed, copies, is_served = ledger._changed_to(table, lengths, lengths, is_target)
        faults[_OUT_OF_PAGES] = ~is_served

        is_copy = is_target & is_served & (sources != jnp.arange(self.sequences))
        changed = dataclasses.replace(
            changed,
            starts=jnp.where(is_copy, lengths, jnp.minimum(changed.starts, changed.lengths)),
            refused=jnp.where(is_copy, ledger.refused[sources], ledger.refused),
        )
        return changed.refusing(faults), copies, faults

    @jax.jit
    def accept(
        self, counts: jax.Array, path: jax.Array
    ) -> tuple["Ledger", PageCopies, TokenMoves, Faults]:
        """`path` is [sequences, D], where D may be 0. Kept tokens past the first D do not move."""
        ledger, is_unwritten = self._rolled_back()
        added = opaque(ledger.lengths - ledger.starts)
        D = path.shape[1]
        place = jnp.arange(D, dtype=jnp.int32)[None]
        is_kept = place < counts[:, None]
        before = jnp.pad(path, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
        limit = jnp.where(counts > D, D, added)[:, None]
        faults = {
            _UNWRITTEN: is_unwritten & (counts > 0),
            "counts must lie between 0 and the number of tokens that the last step added": (
                ~is_unwritten & ((counts < 0) | (counts > added))
            ),
            "path must rise, and stay within the tokens that the last step added": (
                (is_kept & ((path <= before) | (path >= limit))).any(1)
            ),
        }
        faults = {message: flags & ~self.refused for message, flags in faults.items()}
        is_valid = ~self.refused & ~any_of(faults)

        lengths = ledger.starts + counts.clip(0, added)
        is_moved = is_kept & (path != place)
        position = ledger.starts[:, None] + place
        first_moved = position.min(1, where=is_moved, initial=self.max_length)
        changed, copies, is_served = ledger._changed_to(
            ledger.page_table, lengths, jnp.minimum(first_moved, lengths), is_valid
        )
        faults[_OUT_OF_PAGES] = ~is_served

        sequence = jnp.arange(self.sequences)[:, None]
        is_moved &= (is_valid & is_served)[:, None]
        moves = TokenMoves(
            ledger.slots(sequence, ledger.starts[:, None] + path).ravel(),
            jnp.where(is_moved, changed.slots(sequence, position), -1).ravel(),
        )
        return changed.refusing(faults), copies, moves, faults

    def refusing(self, faults: Faults) -> "Ledger":
        return dataclasses.replace(self, refused=self.refused | any_of(faults))

    def _changed_to(
        self, table: jax.Array, lengths: jax.Array, first_written: jax.Array, chosen: jax.Array
    ) -> tuple["Ledger", PageCopies, jax.Array]:
        """With new rows for the chosen, whose pages are their own from `first_written` on.

        The flags say who got the pages for that. The others keep their old rows, so an old row's
        pages count as held throughout.
        """
        table = jnp.where(self._holding(0, lengths), table, NO_PAGE)
        is_gained = chosen[:, None] & (table != self.page_table)
        references = self._references(self.page_table)
        references += self._references(jnp.where(is_gained, table, NO_PAGE))
        is_copied = chosen[:, None] & (table != NO_PAGE) & (references[table] > 1)
        is_copied &= self._columns() >= (first_written // self.page_size)[:, None]
        needs = is_copied.sum(1, dtype=jnp.int32)
        is_served, first_rank, free_list = self._allot(needs, references)

        is_copied &= is_served[:, None]
        rank = first_rank[:, None] + is_copied.cumsum(1, dtype=jnp.int32) - 1
        rank = jnp.where(is_copied, rank, self.pages)
        sources = jnp.zeros_like(free_list).at[rank].set(table, mode="drop")
        table = jnp.where(is_copied, free_list.at[rank].get(mode="clip"), table)
        changed = dataclasses.replace(
            self,
            page_table=jnp.where((chosen & is_served)[:, None], table, self.page_table),
            lengths=jnp.where(chosen & is_served, lengths, self.lengths),
        )
        return changed, PageCopies(sources, free_list, is_copied.sum(dtype=jnp.int32)), is_served

    def _allot(
        self, needs: jax.Array, references: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Who gets all the pages that they need, where those start in the free list, and that list.

        The smallest needs come first, so that one long prompt cannot stop all decoding.
        """
        is_free = references == 0
        rank = jnp.where(is_free, is_free.cumsum(dtype=jnp.int32) - 1, self.pages)
        every_page = jnp.arange(self.pages, dtype=jnp.int32)
        free_list = jnp.zeros_like(every_page).at[rank].set(every_page, mode="drop")
        order = jnp.argsort(needs, stable=True)
        stops = jnp.zeros_like(needs).at[order].set(needs[order].cumsum(dtype=jnp.int32))
        return stops <= is_free.sum(), stops - needs, free_list

    def _references(self, table: jax.Array) -> jax.Array:
        """How often each page occurs."""
        pages = jnp.where(table == NO_PAGE, self.pages, table)
        return jnp.zeros(self.pages, jnp.int32).at[pages].add(1, mode="drop")

    def _rolled_back(self) -> tuple["Ledger", jax.Array]:
        """Without the step's tokens in the flagged sequences, where a layer lacks them.

        Their slots still hold whatever an earlier sequence left there.
        """
        is_unwritten = self.pending.any(0) & (self.lengths > self.starts)
        lengths = jnp.where(is_unwritten, self.starts, self.lengths)
        table = jnp.where(self._holding(0, lengths), self.page_table, NO_PAGE)
        pending = jnp.zeros_like(self.pending)
        ledger = dataclasses.replace(self, page_table=table, lengths=lengths, pending=pending)
        return ledger, is_unwritten

    def _settled(self) -> tuple["Ledger", Faults]:
        """`_rolled_back`, for a method that expects the step to be complete."""
        ledger, is_unwritten = self._rolled_back()
        faults = {_UNWRITTEN: is_unwritten & ~self.refused}
        return ledger.refusing(faults), faults

    def _without_unseen_pages(self) -> "Ledger":
        """Without those that lie behind the window of every later query."""
        if self.window is None:
            return self
        is_seen = self._holding(self._first_seen(self.lengths), self.lengths)
        return dataclasses.replace(self, page_table=jnp.where(is_seen, self.page_table, NO_PAGE))

    def _first_seen(self, position: jax.Array) -> jax.Array | int:
        return 0 if self.window is None else opaque(position - self.window)

    def _holding(self, first: jax.Array | int, stop: jax.Array) -> jax.Array:
        """Flags for the columns from that of position `first`, while they start before `stop`."""
        start = self._columns() * self.page_size
        return (start + self.page_size > jnp.reshape(first, (-1, 1))) & (start < stop[:, None])

    def _columns(self) -> jax.Array:
        return jnp.arange(self.page_table.shape[1], dtype=jnp.int32)[None]


def any_of(faults: Faults) -> jax.Array:
    return functools.reduce(operator.or_, faults.values(), jnp.zeros((), bool))
