"""`explain`, and the tiles that it counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._backends.base import Device
from jflash._dispatch import devices
from tests.support.with_reference import chance, runs


def explain(implementation, B=2, **options):
    x = jax.ShapeDtypeStruct((B, 8192, 4, 128), jnp.bfloat16)
    return jflash.explain(x, x, x, implementation=implementation, **options)


def test_explain_counts_tiles(implementation):
    dense = explain(implementation)
    assert (dense.implementation, dense.rejected) == (implementation, {})
    assert dense.tiles_visited == dense.tiles_total
    side = int((dense.tiles_total / 8) ** 0.5)
    assert explain(implementation, is_causal=True).tiles_visited == 8 * side * (side + 1) // 2
    assert explain(implementation, local_window_size=0).tiles_visited == 8 * side
    later = {"mask": jflash.masks.FromFunction(lambda b, n, i, j: (b > 9) & (n > 19))}
    shard = explain(implementation, **later, batch_offset=10, head_offset=20)
    assert shard.tiles_visited == shard.tiles_total
    half = explain(implementation, key_value_seq_lengths=jnp.array([4096, 4096]))
    assert 2 * half.tiles_visited == half.tiles_total
    assert f"tiles visited: {half.tiles_visited:,} of {half.tiles_total:,}" in str(half)
    assert explain(implementation, B=0).tiles_total == 0


def test_explain_counts_the_tiles_of_each_row_and_head(implementation):
    total, layout = explain(implementation).tiles_total, chance(0.3, 2, 4, 8, 8)
    report = explain(implementation, mask=masks.Blocks(layout, 1024))
    if jax.default_backend() == "gpu" and implementation == "xla":
        layout = layout.any((0, 1))  # There they share a walk.
    assert report.tiles_visited == total * layout.mean()
    ids = runs((0, 4096, 1, 4096), (1, 4096, 0, 4096))
    assert 2 * explain(implementation, segment_ids=ids).tiles_visited == total
    key = jax.random.key(0)
    never = masks.FromFunction(lambda b, n, i, j: jax.random.uniform(key) > 1)
    assert explain(implementation, mask=never).tiles_visited == 0
    reports = []
    jax.jit(lambda: reports.append(explain(implementation, segment_ids=ids)))()
    assert 2 * reports[0].tiles_visited == total


def test_explain_under_jit(implementation):
    reports = []
    jax.jit(lambda n: reports.append(explain(implementation, query_seq_lengths=n)))(np.ones(2, int))
    assert reports[0].tiles_visited is None
    assert reports[0].tiles_total == explain(implementation).tiles_total


@pytest.mark.parametrize(("H", "keys"), [(4, 128), (36, 128), (100, 64)])
def test_explain_counts_the_tiles_of_heads_that_a_gpu_pads(H, keys, monkeypatch):
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "NVIDIA H100", 90, 132))
    monkeypatch.setattr("jflash._backends.hopper.Hopper.cannot_run", lambda *_: None)
    query, key = (jax.ShapeDtypeStruct((2, T, 8, H), jnp.bfloat16) for T in (1, 1024))
    report = jflash.explain(query, key, key, key_value_seq_lengths=[1024, 512])
    assert report.implementation == "hopper"
    assert report.tiles_visited == 8 * (1024 + 512) // keys
    assert report.tiles_total == 8 * (1024 + 1024) // keys
