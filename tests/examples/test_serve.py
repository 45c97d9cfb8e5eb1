"""The serving example, on a tiny Llama with random weights."""

import json
import re

import jax
import numpy as np
import pytest

from examples import batching, chat, llama, serve
from tests.support import serving
from tests.support.models import assert_close
from tests.support.serving import WORDS, of_the_answer, reference_logits, run

# The tests share these sizes, and so two compiled steps.
SIZES = {"sequences": 3, "pages": 12, "page_size": 4, "step_tokens": 8}
FLAGS = [x for name, size in SIZES.items() for x in (f"--{name.replace('_', '-')}", size)]

pytestmark = pytest.mark.xdist_group("serve")


@pytest.fixture(autouse=True)
def in_float32():
    with jax.default_matmul_precision("float32"):
        yield


@pytest.fixture
def folder(tmp_path):
    return serving.write_folder(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama.load(serving.write_folder(tmp_path_factory.mktemp("llama")))


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prompt(seed, length):
    return np.random.default_rng(seed).integers(len(WORDS), size=length).tolist()


def check(served, **reference):
    for request, logits in served.items():
        assert request.is_done
        if request.answer:
            want = of_the_answer(request, reference_logits(request.tokens, **reference))
            assert_close(logits, want)
            assert request.answer == logits.argmax(-1).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_join_and_leave_get_the_logits_of_a_full_pass(model, seed):
    random, prefixes = np.random.default_rng(seed), [prompt(0, 14), prompt(1, 8), []]
    arrivals = [
        (step, prefixes[random.integers(3)] + prompt(step, 1 + step % 9), size)
        for step, size in zip(np.sort(random.integers(30, size=12)), range(24, 0, -2), strict=True)
    ]
    server = batching.Server(model, **SIZES)
    served = run(server, arrivals, cancellations={32: 4, 33: 11})
    check(served)
    assert all(len(x.answer) == x.max_tokens for x in served if x.number not in (4, 11))
    assert min(server.totals.shared, server.totals.preemptions) > 0
    assert server.cache.release([0, 1, 2]).free_pages == SIZES["pages"]


def test_all_mixes_take_two_programs(model):
    run(batching.Server(model, **SIZES), [(0, prompt(0, 3), 2)])
    before = batching._step._cache_size()
    run(batching.Server(model, **SIZES), [(i, prompt(i, 1 + 5 * i), 6) for i in range(5)])
    assert batching._step._cache_size() == before


def test_a_prefix_is_computed_once(model):
    """For requests that arrive together, and for one that comes after those have left."""
    server, prefix = batching.Server(model, **SIZES), prompt(0, 20)
    check(run(server, [(step, [*prefix, i], 3) for i, step in enumerate([0, 0, 0, 12])]))
    assert (server.totals.shared, server.totals.computed) == (3 * 20, 20 + 4 * 3)


def test_a_full_pool_gives_up_a_wanted_prefix_last(model):
    server, prefix = batching.Server(model, **SIZES), prompt(0, 20)
    check(run(server, [(0, [*prefix, i], 24) for i in range(2)] + [(0, prefix + [7] * 20, 1)]))
    assert server.totals.shared >= 2 * 20


def test_a_long_prompt_does_not_hold_up_an_answer(model):
    server = batching.Server(model, **SIZES)
    first, second = server.submit([5], 10), server.submit(prompt(0, 28), 1)
    assert [list(server.step().writers.values()) for _ in range(4)] == [
        *[[first]] * 3,
        [first, second],
    ]


def test_requests_that_each_fill_the_pool_take_turns(model):
    served = run(batching.Server(model, **SIZES), [(0, prompt(i, 4), 45) for i in range(3)])
    check(served)
    assert [len(request.tokens) for request in served] == [49] * 3


def test_an_end_token_ends_an_answer(model):
    (whole,) = run(batching.Server(model, **SIZES), [(0, prompt(0, 5), 12)])
    end = whole.answer[4]
    (ended,) = run(batching.Server(model, **SIZES, end_tokens=[end]), [(0, prompt(0, 5), 12)])
    assert ended.answer == whole.answer[: whole.answer.index(end) + 1]


def test_sampling_follows_the_temperature_and_the_seed_but_not_the_batch(model):
    def answers(seed, gap):
        server = batching.Server(model, **SIZES, temperature=2.0, seed=seed)
        return [x.answer for x in run(server, [(gap * i, [5], 8) for i in range(4)])]

    assert answers(0, gap=0) == answers(0, gap=5) != answers(1, gap=0)
    server = batching.Server(model, **SIZES, temperature=2.0)
    drawn = [x.answer[0] for x in run(server, [(0, [5], 1)] * 900)]
    chances = jax.nn.softmax(reference_logits([5])[0] / 2)
    assert np.abs(np.bincount(drawn, minlength=len(WORDS)) / 900 - chances).max() < 0.04


def test_logits_that_are_not_finite_raise(model):
    server = batching.Server(jax.tree.map(lambda x: x * np.nan, model), **SIZES)
    with pytest.raises(FloatingPointError, match="request 0"):
        run(server, [(0, [5], 1)])


@pytest.mark.parametrize(
    ("tokens", "max_tokens", "message"),
    [
        ([], 1, "the prompt needs tokens"),
        ([1, 32], 1, "each from 0 to 31"),
        ([1], 0, "max_tokens must be at least 1"),
        ([1] * 60, 5, "pass the context, 64 tokens"),
        ([1] * 40, 10, "need 13 pages, but the pool has 12"),
    ],
)
def test_a_request_that_cannot_end_is_refused(model, tokens, max_tokens, message):
    server = batching.Server(model, **SIZES)
    with pytest.raises(ValueError, match=message):
        server.submit(tokens, max_tokens)
    assert not server.is_busy


def test_tied_embeddings_and_a_newer_config(folder):
    rope = serving.LLAMA_3_ROPE | {"rope_theta": serving.CONFIG["rope_theta"]}
    config = {name: x for name, x in serving.CONFIG.items() if not name.startswith("rope")}
    config |= {"tie_word_embeddings": True, "rope_parameters": rope}
    (folder / "config.json").write_text(json.dumps(config))
    served = run(batching.Server(llama.load(folder), **SIZES), [(0, prompt(0, 30), 1)])
    check(served, head="model.embed_tokens")


@pytest.mark.parametrize("cache_dtype", [None, "int8"])
def test_in_bfloat16(cache_dtype, folder):
    """Both formats keep 8 bits of a number, and the logits are of the order of 1."""
    server = batching.Server(llama.load(folder, "bfloat16"), **SIZES, cache_dtype=cache_dtype)
    ((request, logits),) = run(server, [(0, prompt(0, 30), 1)]).items()
    error = np.abs(logits - of_the_answer(request, reference_logits(request.tokens)))
    assert error.mean() < 0.1


def test_the_chat_template_and_the_end_tokens(folder):
    def words(tokens):
        return " ".join(WORDS[token] for token in tokens)

    found = chat.Chat(folder)
    assert found.end_tokens == {0, 2, 3}
    assert words(found.question("w8", "w9")) == "<s> system w9 </s> user w8 </s> assistant"
    assert words(found.plain("w7 w8 w9 w10 w11")) == "<s> w7 w8 w9 w10 w11"
    named = [{"name": "tools", "template": "w7"}, {"name": "default", "template": "w8"}]
    change(folder / "tokenizer_config.json", chat_template=named)
    assert words(chat.Chat(folder).question("w10")) == "w8"
    (folder / "chat_template.jinja").write_text("w9 {{ messages[0].content }}")
    assert words(chat.Chat(folder).question("w10")) == "w9 w10"


@pytest.mark.parametrize("style", [["--system", "w20 w21 w22"], ["--plain"]])
def test_the_program_prints_each_greedy_answer(style, command, folder):
    texts = ["w7 w8", "w9", "w10 w11 w12 w13 w14", "w15"]
    flags = "--tokens", 12, "--dtype", "float32", *style, *FLAGS
    printed = command(serve, "--model", folder, "--prompt", *texts, *flags)
    frame = (
        "<s> {}" if style == ["--plain"] else "<s> system w20 w21 w22 </s> user {} </s> assistant"
    )
    expected = []
    for number, text in enumerate(texts, 1):
        tokens, answer = list(map(WORDS.index, frame.format(text).split())), []
        while len(answer) < 12 and (token := reference_logits(tokens)[-1].argmax()) not in (
            0,
            2,
            3,
        ):
            tokens.append(token)
            answer.append(WORDS[token])
        expected.append(f"[{number}] {text}\n{' '.join(answer)}{' [...]' * (len(answer) == 12)}")
    assert sorted(re.findall(r"^(\[\d\] .*\n.*)\n\n", printed, re.MULTILINE)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", 0], "--tokens must be at least 1"),
        (["--page-size", -1], "--page-size must be at least 1"),
        (["--pages", 2**31], "cannot make a cache of these --pages"),
        (["--temperature", "nan"], "--temperature must be finite"),
        (["--seed", -1], "--seed must be from 0"),
        (["--prompt", "w7", " "], "--prompt must not be empty"),
        (["--plain", "--system", "w7"], "argument --system: not allowed with"),
        (["--prompt", "w31"], "--model: the chat template failed: not that word"),
        (["--prompt", "w7", "--tokens", 60], "--prompt 1, with --tokens 60: .* pass the context"),
        (["--prompt", "w7", "w8 " * 20, "--tokens", 2, "--pages", 1], "--prompt 2, .* 2 pages"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, refusal, folder):
    assert re.match(message, refusal(serve, "--model", folder, *arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2', not 'llama'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"rope_scaling": {"type": "yarn"}}, "the rope_type is 'yarn'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks 'factor'"),
        ({"num_key_value_heads": 3}, "cannot follow the config"),
        ({"num_hidden_layers": 3}, "lack 'model.layers.2."),
        ({"intermediate_size": 20}, "is (16, 24), not (16, 20)"),
    ],
)
def test_a_bad_config_is_refused(changes, message, refusal, folder):
    change(folder / "config.json", **changes)
    assert re.match(f"--model: .*{re.escape(message)}", refusal(serve, "--model", folder))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model-1.safetensors", "has no model-1.safetensors"),
        ("model.safetensors.index.json", "has no model.safetensors"),
        ("tokenizer_config.json", "has no chat template: pass --plain"),
    ],
)
def test_a_bad_file_is_refused(name, message, refusal, folder):
    (folder / name).write_text("cut short")
    assert refusal(serve, "--model", folder).startswith(f"--model: cannot read {folder / name}")
    (folder / name).unlink()
    assert message in refusal(serve, "--model", folder)
