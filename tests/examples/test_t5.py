"""The T5 example, on a tiny model with random weights."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from examples import bert, t5
from tests.support.models import assert_close, logits_of, with_random_variables

TINY = t5.Config(32, 16, 8, 24, 2, 3, 2, 8, 12, eos_token_id=-1)
SOURCES = [[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], [2, 7, 8]]
STEPS = 10


@pytest.fixture(scope="module")
def tiny():
    return with_random_variables(t5.T5(TINY), inputs=2)


@pytest.fixture(scope="module")
def written(tiny):
    return t5.generate(*tiny, SOURCES, STEPS)


def test_buckets_widen_with_the_distance():
    distances = jnp.array([0, 1, 7, 8, 11, 12, 15, 16, 31, 32, 63, 64, 90, 91, 5000])
    expected = [0, 1, 7, 8, 8, 9, 9, 10, 11, 12, 13, 14, 14, 15, 15]
    config = t5.Config()
    assert t5.bucket(config, False, distances, 0).tolist() == expected
    assert t5.bucket(config, False, 0, distances[1:]).tolist() == [16 + x for x in expected[1:]]
    in_decoder = t5.bucket(config, True, jnp.array([-4, 0, 15, 16, 18, 19, 112, 113, 5000]), 0)
    assert in_decoder.tolist() == [0, 0, 15, 16, 16, 17, 30, 31, 31]


def test_generation_equals_the_full_pass_and_ignores_padding(tiny, written):
    assert len(set(written[0])) > 2, "one repeated token would hide a wrong position"
    target = np.pad(written, ((0, 0), (1, 0)))[:, :-1]
    source, lengths = bert.pad(SOURCES)
    padded = logits_of(*tiny, source, target, lengths)
    assert padded.argmax(-1).tolist() == written
    assert_close(padded[1:], logits_of(*tiny, SOURCES[1:], target[1:]))


def test_each_row_stops_at_its_own_end(tiny, written):
    end = next(token for token in written[0] if token not in written[1])
    model = t5.T5(dataclasses.replace(TINY, eos_token_id=end))
    expected = [row[: [*row, end].index(end) + 1] for row in written]
    assert len(expected[0]) != len(expected[1])
    assert t5.generate(model, tiny[1], SOURCES, STEPS) == expected


def test_generation_refuses_what_it_cannot_do(tiny):
    with pytest.raises(ValueError, match="each of the sources needs a token"):
        t5.generate(*tiny, [[1], []], 1)
    with pytest.raises(ValueError, match="sources must hold tokens from 0 to 31"):
        t5.generate(*tiny, [[32]], 1)


def test_the_program_refuses_bad_arguments(refusal, tmp_path):
    assert refusal(t5, "--tokens", 0).startswith("--tokens must be at least 1")
    assert refusal(t5, "--text", "a", " ").startswith("--text must not be empty")
    (tmp_path / "config.json").write_text('{"model_type": "t5", "feed_forward_proj": "gated-gelu"}')
    assert "only 'relu' is implemented" in refusal(t5, "--model", tmp_path)
