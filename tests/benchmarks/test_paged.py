"""The cases on paged caches run at tiny sizes, and their check is the plain formula."""

import dataclasses

import numpy as np
import pytest

from benchmarks import ours_paged
from benchmarks.paged import Paged, plain_formula
from benchmarks.suites import fp8, mixed, mla, paged, prefill, serving
from tests.benchmarks.in_process import statuses

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

HEADS = {"N": 4, "K": 2, "H": 16}
MIXED = Paged(np.int32([7, 1, 1]), np.int32([21, 9, 30]), page=4, **HEADS)
LATENT = dataclasses.replace(MIXED, K=1, H=48, layers=2, value_size=32, softmax_scale=0.25)


def test_the_reference_is_the_plain_formula():
    query, [pools], _ = MIXED.operands
    ((_, found),) = plain_formula(MIXED)()
    wanted = []
    for pages, count, length in zip(MIXED.table, MIXED.queries, MIXED.lengths, strict=True):
        key, value = (np.asarray(x, np.float64)[pages, :, -1].reshape(-1, 16) for x in pools)
        for seen in range(length - count + 1, length + 1):
            weights = np.exp(np.asarray(query[len(wanted), 2:], np.float64) @ key[:seen].T / 4)
            wanted.append(weights @ value[:seen] / weights.sum(1, keepdims=True))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_latent_is_its_own_values():
    query, [(pool, no_values), _], _ = LATENT.operands
    ((_, found),) = plain_formula(LATENT)()
    latent = np.asarray(pool, np.float64)[LATENT.table[-1]].reshape(-1, 48)[:30]
    weights = np.exp(np.asarray(query[-1], np.float64) @ latent.T / 4)
    wanted = weights @ latent[:, :32] / weights.sum(1, keepdims=True)
    assert no_values is None
    np.testing.assert_allclose(found[-1], wanted, atol=1e-5)


def test_a_latent_counts_once():
    step = mla.latent(T=1, N=128, B=3, S=1000)
    assert step.flop == 2 * 3 * 128 * 1000 * (576 + 512)
    assert step.cache_bytes == 3 * 1000 * 576 * 2
    assert mla.in_fp8(step).cache_bytes == 3 * 1000 * 576


def test_every_storage_holds_the_same_numbers():
    def keys(**fields):
        _, [(key, _)], (scale, _) = dataclasses.replace(MIXED, is_quantised=True, **fields).operands
        return np.asarray(key, np.float64) * np.asarray(1 if scale is None else scale)[..., None]

    wanted = keys()
    assert wanted.std() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(keys(storage="int8"), wanted)
    np.testing.assert_array_equal(keys(storage="float8_e4m3fn"), wanted)
    np.testing.assert_array_equal(keys(storage="float8_e4m3fn", has_token_scales=True), wanted)


def test_no_cache_stays_in_l2():
    steps = [serving.decoding([length], 16) for length in 2 ** np.arange(10, 22)]
    assert min(step.copies * step.cache_bytes for step in steps) >= 2**27


@pytest.mark.parametrize(
    "case",
    [
        paged.decoding_case("decoding", Paged(np.int32([1, 1]), np.int32([9, 30]), 4, 4, 2, 16, 2)),
        mixed.mixed_case("mixed", [(7, 21)], np.array([9, 30]), 4, **HEADS),
        prefill.prefill_case(2, 10, 4, **HEADS),
        fp8.fp8_case("fp8", dataclasses.replace(MIXED, queries=np.int32([1, 1, 1]))),
        mla.mla_case(LATENT),
        mla.mla_case(mla.in_fp8(dataclasses.replace(LATENT, queries=np.int32([1, 1, 1])))),
    ],
    ids=["paged", "mixed", "prefill", "fp8", "mla", "mla in fp8"],
)
def test_jflash_is_right_in_every_way(case):
    names = [name for name, x in case.contenders.items() if x.role != "peer" and name != "Triton"]
    assert statuses(case, *names) == {name: {"right"} for name in names}


def test_a_contender_may_have_its_own_tolerance():
    longer = ours_paged.contender(dataclasses.replace(MIXED, lengths=np.int32([22, 9, 30])))
    variants = {"strict": longer, "lenient": longer._replace(tolerance=0.9)}
    found = statuses(serving.paged_case("one key more", MIXED, [], variants), *variants)
    assert found == {"strict": {"wrong"}, "lenient": {"right"}}
