"""Each strategy sends what the manual says, and shares the tiles evenly."""

import collections
import functools
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding

import jflash
from jflash import _parallel, masks
from jflash._parallel.choice import choose
from tests.support import h200
from tests.support.cases import CAUSAL
from tests.support.hopper.kernels import kernels
from tests.support.processes import on_eight_devices
from tests.support.ring import BY_TOKEN, STRATEGIES
from tests.support.traffic import bytes_sent

GUIDE = pathlib.Path(__file__).parents[2] / "docs/guides/devices.md"
P, H = 8, 128
WINDOW = {"local_window_size": (4096, 0)}
ZIGZAG = CAUSAL | {"order": "zigzag"}


def table(first_titles):
    """The cells of the guide's table whose head begins so."""
    lines = re.search(
        rf"^\| {re.escape(first_titles)}.*\n.*\n((?:\|.*\n)+)", GUIDE.read_text(), re.M
    )
    return [[cell.strip(' `"') for cell in x.split("|")[1:-1]] for x in lines[1].splitlines()]


def stated(strategy, N, K, swaps, steps=P, passes=2, L=8192):
    """By the guide's formulas, the bytes of each collective."""
    r = P // math.gcd(K, P)
    sizes = {
        "Q": 4 * L * N * H,
        "KV": 4 * L * K * H,
        "G": 8 * L * K * H,
        "P": P,
        "n": steps,
        "r": r,
    }
    holds = {"Always": True, "With a swap": swaps, "r = 1": r == 1, "r > 1": r > 1}
    found = collections.Counter()
    for name, when, collective, *formulas in table("Strategy | When"):
        if name == strategy and holds[when]:
            formula = "+".join(formulas[:passes]).translate(str.maketrans("·\N{MINUS SIGN}", "*-"))
            found[collective] += eval(formula, sizes)
    return dict(+found)


def program(mesh, N, K, L=8192, **options):
    """The function on all devices, and abstract arguments for it."""
    attend = functools.partial(jflash.context_parallel_attention, axis_name="ring", **options)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=BY_TOKEN, out_specs=BY_TOKEN)
    array = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, BY_TOKEN))
    return mapped, [array((1, P * L, heads, H), jnp.bfloat16) for heads in (N, K, K)]


def compiled(passes, N, K, **options):
    mapped, arrays = program(Mesh(h200.cards(P), "ring"), N, K, **options)

    def both(d_out, *arrays):
        out, pull_back = jax.vjp(mapped, *arrays)
        return out, pull_back(d_out)

    lowered = jax.jit(both).lower(arrays[0], *arrays) if passes == 2 else None
    return (lowered or jax.jit(mapped).lower(*arrays)).compile()


#: The strategy, K, the options, and what the guide's formulas need to know of those.
COMPILED = {
    "all_to_all": ("all_to_all", 8, CAUSAL, {"swaps": False}),
    "all_to_all_of_shared_heads": ("all_to_all", 2, CAUSAL, {"swaps": False}),
    "all_gather": ("all_gather", 2, CAUSAL, {"swaps": True}),
    "all_gather_zigzag": ("all_gather", 2, ZIGZAG, {"swaps": False}),
    "ring": ("ring", 2, CAUSAL, {"swaps": True}),
    "ring_zigzag": ("ring", 2, ZIGZAG, {"swaps": False}),
    "ring_window": ("ring", 2, WINDOW, {"swaps": False, "steps": 2}),
}


@pytest.mark.needs("mosaic compiler")
@pytest.mark.parametrize("passes", [1, 2], ids=["forward", "both"])
@pytest.mark.parametrize("name", COMPILED)
def test_eight_gpus_send_what_the_guide_says(name, passes):
    strategy, K, options, facts = COMPILED[name]
    found = compiled(passes, 32, K, strategy=strategy, **options)
    assert kernels(found)
    assert bytes_sent(found, P) == stated(strategy, 32, K, passes=passes, **facts)


@pytest.mark.needs("mosaic compiler")
def test_a_window_to_both_sides_sends_the_keys_once_more():
    found = compiled(2, 32, 2, strategy="ring", local_window_size=4096)
    usual = stated("ring", 32, 2, swaps=False, steps=3)["collective-permute"]
    assert bytes_sent(found, P) == {"collective-permute": usual + 2 * (4 * 8192 * 2 * H)}


@pytest.fixture
def chosen(monkeypatch):
    """Traces a call, and returns its strategy and the bytes that this expects to send."""
    seen = []

    def recording(name, call, devices):
        strategy = choose(name, call, devices)
        seen.append((strategy, strategy.bytes_sent(call)))
        return strategy

    def traced(N, K, **options):
        mapped, arrays = program(AbstractMesh((P,), ("ring",)), N, K, **options)
        jax.eval_shape(mapped, *arrays)
        return seen.pop()

    monkeypatch.setattr(_parallel, "choose", recording)
    return traced


def test_the_guides_examples(chosen):
    rows = table("N | K | Mask")
    assert rows
    for N, K, mask, *cells, cheapest in rows:
        heads, is_causal = (int(N), int(K)), mask == "Causal"
        options = CAUSAL if is_causal else WINDOW
        assert chosen(*heads, **options)[0].name == cheapest
        for strategy, cell in zip(STRATEGIES, cells, strict=True):
            if cell == "Cannot serve":
                with pytest.raises(ValueError, match=r"'all_to_all' cannot serve .* do not divide"):
                    chosen(*heads, strategy=strategy, **options)
                continue
            by_formula = stated(strategy, *heads, is_causal, P if is_causal else 2)
            expected = chosen(*heads, strategy=strategy, **options)[1]
            assert expected == sum(by_formula.values()) == int(cell.split()[0]) * 2**20


def test_the_exceptions_to_the_fewest_bytes(chosen):
    assert chosen(28, 4, L=2**16, **CAUSAL)[0].name == "all_gather"
    assert chosen(28, 4, L=2**16 + 2, **CAUSAL)[0].name == "ring"
    assert chosen(32, 1, L=8191, **CAUSAL)[0].name == "all_to_all"


def test_a_mask_functions_table_counts_in_the_choice(chosen):
    shared = masks.FromFunction(lambda b, n, i, j: (i - j) % 3 == 0)
    by_head = masks.FromFunction(lambda b, n, i, j: (i - j) % 3 == n)
    assert chosen(32, 8, L=2**13, mask=shared)[0].name == "all_to_all"
    assert chosen(32, 8, L=2**14, mask=shared)[0].name == "all_gather"
    assert chosen(32, 8, L=2**15, mask=shared)[0].name == "ring"
    assert chosen(32, 8, L=2**13, mask=by_head)[0].name == "ring"


@pytest.mark.parametrize(
    ("options", "swaps"),
    [
        ({}, False),
        (WINDOW, False),
        ({"local_window_size": (50_000, 0)}, True),
        ({"mask": masks.Window(0, None)}, True),
        ({"mask": masks.Causal() | masks.Prefix(100)}, True),
        (CAUSAL | {"mask": masks.Blocks(np.ones((8, 8), bool), 8192)}, False),
    ],
    ids=str,
)
def test_when_tokens_are_swapped(options, swaps, chosen):
    assert chosen(8, 8, strategy="all_gather", **options)[0].swaps == swaps


def test_causal_tiles_are_balanced_on_eight_devices():
    printed = on_eight_devices("tests.support.counted_tiles", *STRATEGIES)
    found = re.findall(r"^(\w+) (forward|backward): ([\d ]+)$", printed, re.MULTILINE)
    assert len(found) == 2 * len(STRATEGIES), printed
    for *_, counts in found:
        tiles = np.array(counts.split(), int)
        # Eight heads, each with the lower triangle of 32 by 32 tiles.
        assert (len(tiles), tiles.sum()) == (P, 8 * 32 * 33 // 2)
        assert np.abs(tiles / tiles.mean() - 1).max() <= 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_backward_pass_keeps_only_a_shard(strategy):
    def kept(shards):
        x = jax.ShapeDtypeStruct((shards, 1, 64, 8, H), jnp.bfloat16)
        attend = functools.partial(
            jflash.context_parallel_attention, axis_name="ring", strategy=strategy, **CAUSAL
        )
        each = jax.vmap(lambda q, k: jax.vjp(attend, q, k, k)[1], axis_name="ring")
        arrays = jax.tree.leaves(jax.eval_shape(each, x, x.update(shape=(shards, 1, 64, 2, H))))
        return sum(y.size * y.dtype.itemsize for y in arrays) / shards

    assert kept(8) < 1.01 * kept(2)
