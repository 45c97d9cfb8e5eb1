"""Continuous batching on a `KVCache`: which requests run in each step, and with which tokens.

Requests are served in the order of their arrival. Each step has a budget of tokens. A request that
is writing takes one, and prompts take the rest, in chunks if they are long. A new request shares
the pages of any sequence that starts as it does, even of one that has ended. If the pages run out,
the newest request goes back to the queue, and its tokens are read again later.
"""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jflash
from examples.llama import Llama


@dataclasses.dataclass(eq=False)
class Request:
    """`tokens` is the prompt, and then the answer so far, with its end token if it wrote one."""

    number: int
    tokens: list[int]
    prompt_length: int
    max_tokens: int
    is_done: bool = False

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Step(NamedTuple):
    """The requests that wrote a token, by their row in `logits`, from which it was drawn."""

    writers: dict[int, Request]
    logits: jax.Array


@dataclasses.dataclass
class Totals:
    """`computed` tokens went through the model, and `shared` ones did not have to."""

    steps: int = 0
    computed: int = 0
    shared: int = 0
    written: int = 0
    preemptions: int = 0


@functools.partial(jax.jit, static_argnames="temperature", donate_argnames="cache")
def _step(
    model: Llama,
    cache: jflash.KVCache,
    tokens: jax.Array,
    counts: jax.Array,
    numbers: jax.Array,
    key: jax.Array,
    temperature: float,
) -> tuple[jflash.KVCache, jax.Array, jax.Array]:
    """The cache, and each sequence's next token and logits. The token is -1 if they are not finite.

    `tokens` is packed, or [sequences, 1]. `numbers` are those of the sequences' requests.
    """
    features, cache = model(tokens, cache.extend(counts))
    logits = model.logits(features[counts.cumsum() - 1] if tokens.ndim == 1 else features[:, 0])

    def draw(logits: jax.Array, number: jax.Array, length: jax.Array) -> jax.Array:
        # A request's random numbers depend neither on its neighbours nor on the step.
        own = jax.random.fold_in(jax.random.fold_in(key, number), length)
        return jnp.argmax(logits + temperature * jax.random.gumbel(own, logits.shape))

    chosen = jax.vmap(draw)(logits, numbers, cache.lengths) if temperature else logits.argmax(-1)
    return cache, jnp.where(jnp.isfinite(logits).all(-1), chosen, -1), logits


# Outside `jax.jit`, or without donation, these would copy the pages.
_share = jax.jit(jflash.KVCache.share, donate_argnums=0)
_truncate = jax.jit(jflash.KVCache.truncate, donate_argnums=0)


class Server:
    """Call `submit` and `cancel` at any time, and `step` while `is_busy`.

    Args:
      sequences: How many requests may run at once.
      pages: The size of the cache's pool.
      step_tokens: The budget of a step.
      end_tokens: Those that end an answer.
      temperature: 0 takes the likeliest token.
      cache_dtype: By default the model's.
    """

    def __init__(
        self,
        model: Llama,
        *,
        sequences: int,
        pages: int,
        page_size: int = 16,
        step_tokens: int = 64,
        end_tokens: Collection[int] = (),
        temperature: float = 0.0,
        seed: int = 0,
        cache_dtype: DTypeLike | None = None,
    ) -> None:
        if step_tokens < 1:
            raise ValueError(f"step_tokens must be at least 1, got {step_tokens}")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        self.model = model
        self.step_tokens = step_tokens
        self.end_tokens = frozenset(end_tokens)
        self.temperature = temperature
        self.cache = model.empty_cache(
            cache_dtype,
            sequences=sequences,
            pages=pages,
            page_size=page_size,
            max_length=min(model.config.max_position_embeddings, pages * page_size),
        )
        self.totals = Totals()
        self.waiting: collections.deque[Request] = collections.deque()
        #: By sequence, the oldest request first.
        self.running: dict[int, Request] = {}
        #: The other sequences, the longest unused first. They keep their pages while they can.
        self._idle = list(range(sequences))
        #: The tokens that the cache holds for each sequence.
        self._stored: list[list[int]] = [[] for _ in range(sequences)]
        self._key = jax.random.key(seed)
        self._submitted = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, prompt: Sequence[int], max_tokens: int) -> Request:
        """Queues a request. One that could not run to its end even alone raises `ValueError`."""
        config = self.model.config
        tokens = [operator.index(token) for token in prompt]
        if not tokens or not all(0 <= token < config.vocab_size for token in tokens):
            raise ValueError(f"the prompt needs tokens, each from 0 to {config.vocab_size - 1}")
        if operator.index(max_tokens) < 1:
            raise ValueError(f"max_tokens must be at least 1, got {max_tokens}")
        asked = f"a prompt of {len(tokens)} tokens and an answer of {max_tokens}"
        if len(tokens) + max_tokens > config.max_position_embeddings:
            raise ValueError(f"{asked} pass the context, {config.max_position_embeddings} tokens")
        # An answer's last token is never stored.
        needed = math.ceil((len(tokens) + max_tokens - 1) / self.cache.page_size)
        if needed > self.cache.pages:
            raise ValueError(f"{asked} need {needed} pages, but the pool has {self.cache.pages}")
        request = Request(self._submitted, tokens, len(tokens), max_tokens)
        self._submitted += 1
        self.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        request.is_done = True
        if request in self.waiting:
            self.waiting.remove(request)
        self._retire()

    def step(self) -> Step:
        """Runs the model once."""
        self._make_room()
        self._admit()
        counts = np.zeros(self.cache.sequences, np.int32)
        numbers = np.zeros_like(counts)
        backlog = self._backlog()
        for sequence, request in self.running.items():
            counts[sequence] = min(backlog[sequence], self.step_tokens - counts.sum())
            numbers[sequence] = request.number
        chunks = {
            sequence: request.tokens[len(self._stored[sequence]) :][: counts[sequence]]
            for sequence, request in sorted(self.running.items())
        }
        packed = [token for chunk in chunks.values() for token in chunk]
        if counts.max() <= 1:  # This second shape decodes fastest.
            tokens = np.zeros((len(counts), 1), np.int32)
            tokens[counts > 0, 0] = packed
        else:
            tokens = np.pad(np.array(packed, np.int32), (0, self.step_tokens - len(packed)))

        self.cache, chosen, logits = _step(
            self.model, self.cache, tokens, counts, numbers, self._key, self.temperature
        )

        for sequence, chunk in chunks.items():
            self._stored[sequence] += chunk
        writers = {i: request for i, request in self.running.items() if counts[i] == backlog[i]}
        self._write(writers, chosen.tolist())
        self._retire()
        self.totals.steps += 1
        self.totals.computed += len(packed)
        return Step(writers, logits)

    def _write(self, writers: dict[int, Request], chosen: list[int]) -> None:
        for sequence, request in writers.items():
            if (token := chosen[sequence]) < 0:
                raise FloatingPointError(f"the logits of request {request.number} are not finite")
            request.tokens.append(token)
            request.is_done = token in self.end_tokens or len(request.answer) == request.max_tokens
            self.totals.written += 1

    def _retire(self) -> None:
        for sequence in [i for i, request in self.running.items() if request.is_done]:
            del self.running[sequence]
            self._idle.append(sequence)

    def _backlog(self) -> np.ndarray:
        """For each sequence, how many of its request's tokens the cache lacks."""
        backlog = np.zeros(self.cache.sequences, np.int32)
        for sequence, request in self.running.items():
            backlog[sequence] = len(request.tokens) - len(self._stored[sequence])
        return backlog

    def _spare_pages(self) -> int:
        """How many would be free once the backlog is stored."""
        return int(self.cache.free_pages - self.cache.pages_needed(self._backlog()).sum())

    def _evict(self) -> bool:
        """Cuts an idle sequence, if any holds tokens. What the next request can share goes last."""
        for spared in (self.waiting[0].tokens if self.waiting else [], []):
            for sequence in self._idle:
                stored = self._stored[sequence]
                if (kept := self._shared_length(spared, stored)) < len(stored):
                    del stored[kept:]
                    self.cache = _truncate(self.cache, np.array([len(x) for x in self._stored]))
                    return True
        return False

    def _make_room(self) -> None:
        """Frees pages for the running requests, so that the cache never has to refuse one."""
        while self._spare_pages() < 0:
            if not self._evict():
                sequence, newest = self.running.popitem()
                self._idle.append(sequence)
                self.waiting.appendleft(newest)
                self.totals.preemptions += 1

    def _admit(self) -> None:
        """Starts requests while there are sequences, budget and pages for them."""
        while self.waiting and self._idle and self._backlog().sum() < self.step_tokens:
            tokens = self.waiting[0].tokens
            offers = [self._shared_length(tokens, stored) for stored in self._stored]
            shared = max(offers)
            if any(self._shared_length(tokens, x.tokens) > shared for x in self.running.values()):
                return  # This step computes more of its prefix.
            if math.ceil((len(tokens) - shared) / self.cache.page_size) <= self._spare_pages():
                sequence = self._idle.pop(0)
                self.cache = _share(self.cache, offers.index(shared), sequence, shared)
                self._stored[sequence] = tokens[:shared]
                self.running[sequence] = self.waiting.popleft()
                self.totals.shared += shared
            elif not self._evict():
                return

    def _shared_length(self, tokens: list[int], other: list[int]) -> int:
        """In whole pages, which cost no copy, and without the last token, whose logits are due."""
        length = min(len(tokens[:-1]), len(other))
        length = next((i for i in range(length) if tokens[i] != other[i]), length)
        return length - length % self.cache.page_size
