"""The GPT-2 and BERT examples, on tiny models with random weights."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

from examples import bert, gpt2, t5
from tests.support.models import assert_close, cached_logits, logits_of, pack, with_random_variables

TINY = gpt2.Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=2, n_head=2, n_inner=24)
WORDS = ["<|endoftext|>", *(f"w{i}" for i in range(1, TINY.vocab_size))]


@pytest.fixture(scope="module")
def tiny():
    return with_random_variables(gpt2.GPT2(TINY))


@pytest.fixture
def folder(tmp_path):
    """A tiny random GPT-2 in Hugging Face's format, whose tokens are WORDS."""
    for name in ("huggingface_hub", "tokenizers"):
        pytest.importorskip(name)
    save_file = pytest.importorskip("safetensors.numpy").save_file
    D, random = TINY.n_embd, np.random.default_rng(0)
    layer = {"ln_1": (D,), "attn.c_attn": (D, 3 * D), "attn.c_proj": (D, D), "ln_2": (D,)}
    layer |= {"mlp.c_fc": (D, TINY.n_inner), "mlp.c_proj": (TINY.n_inner, D)}
    layers = {f"h.{i}.{name}": shape for i in range(TINY.n_layer) for name, shape in layer.items()}
    shapes = {"wte.weight": (TINY.vocab_size, D), "wpe.weight": (TINY.n_positions, D)}
    for name, shape in (layers | {"ln_f": (D,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {name: random.normal(0, 0.5, x).astype(np.float16) for name, x in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = {"model_type": "gpt2", **dataclasses.asdict(TINY)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def test_cache_equals_the_full_pass(tiny):
    tokens = np.random.default_rng(0).integers(TINY.vocab_size, size=(2, 12))
    assert_close(cached_logits(*tiny, tokens, [5, 1, 1, 5]), logits_of(*tiny, tokens))


def test_packing_equals_separate_documents(tiny):
    """The row is longer than the context, which bounds only each document."""
    documents = np.random.default_rng(0).integers(TINY.vocab_size, size=(2, 12))
    packed = logits_of(*tiny, *pack(documents, padding=20))
    assert_close(packed[0, :24], np.concatenate(logits_of(*tiny, documents)))
    assert np.isfinite(packed).all()


def test_generation_continues_each_prompt_as_if_alone(tiny):
    prompts = [[3, 1, 4, 1, 5, 9], [2], [7, 8, 2]]
    for prompt, row in zip(prompts, gpt2.generate(*tiny, prompts, 6).tolist(), strict=True):
        # A causal model does not see the zeros, and one length compiles once.
        logits = logits_of(*tiny, [np.pad(prompt + row, (0, 6 - len(prompt)))])
        assert logits[0, len(prompt) - 1 :].argmax(-1)[:6].tolist() == row


def test_sampling_follows_the_temperature_and_the_seed(tiny):
    first, again, other = (
        np.asarray(gpt2.generate(*tiny, [[5]] * 4000, 1, 0.5, seed))[:, 0] for seed in (0, 0, 1)
    )
    assert (first == again).all()
    assert (first != other).any()
    chances = jax.nn.softmax(logits_of(*tiny, [[5] * 12])[0, 0] / 0.5)
    assert np.abs(np.bincount(first, minlength=TINY.vocab_size) / 4000 - chances).max() < 0.03


def test_generation_refuses_what_it_cannot_do(tiny):
    with pytest.raises(ValueError, match="the context is 16, but there are 17"):
        gpt2.generate(*tiny, [[1, 2]], 15)
    with pytest.raises(ValueError, match="prompts"):
        gpt2.generate(*tiny, [[1], []], 1)
    with pytest.raises(ValueError, match="prompts must hold tokens from 0"):
        gpt2.generate(*tiny, [[TINY.vocab_size]], 1)


def test_bert_ignores_padding():
    model, variables = with_random_variables(
        bert.BertForMaskedLM(bert.Config(32, 16, 2, 16, 2, 2, 24))
    )
    rows = [[3, 1, 4, 1, 5, 9], [2, 7, 8]]
    padded = logits_of(model, variables, *bert.pad(rows))
    assert_close(padded[1, :3], logits_of(model, variables, rows[1:])[0])


def test_gpt2_program_fills_the_context(command, folder):
    prompts = ["w1 w2 w3", "w4"]
    text = command(gpt2, "--model", folder, "--prompt", *prompts, "--tokens", 13, "--seed", 1)
    rows = gpt2.generate(*gpt2.load(folder), [[1, 2, 3], [4]], 13, 0.8, 1).tolist()
    whole = [" ".join([x, *(WORDS[i] for i in row)]) for x, row in zip(prompts, rows, strict=True)]
    assert text.strip().split("\n\n") == [x.partition(f" {WORDS[0]}")[0] for x in whole]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", 0], "--tokens must be at least 1"),
        (["--prompt", "w1 w2", "--tokens", 15], "--tokens must be at most 14"),
        (["--prompt", "w1 " * 16], "--prompt must be shorter than the context, 16"),
        (["--prompt", "w1", ""], "--prompt must not be empty"),
        (["--temperature", -1], "--temperature must be at least 0"),
        (["--temperature", "nan"], "--temperature must be at least 0"),
        (["--seed", 2**64], "--seed must be from 0"),
    ],
)
def test_gpt2_refuses_bad_arguments(arguments, message, refusal, folder):
    assert refusal(gpt2, "--model", folder, *arguments).startswith(message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type 'llama', not 'gpt2'"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"n_layer": 3}, "lack 'h.2."),
        ({"n_positions": 32}, "is (16, 16), not (32, 16)"),
    ],
)
def test_gpt2_refuses_a_bad_config(change, message, refusal, folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert re.match(f"--model: .*{re.escape(message)}", refusal(gpt2, "--model", folder))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_gpt2_refuses_a_bad_file(name, refusal, folder):
    (folder / name).write_text("cut short")
    assert refusal(gpt2, "--model", folder).startswith(f"--model: cannot read {folder / name}")
    (folder / name).unlink()
    assert re.match(f"--model: the folder .* has no {name}", refusal(gpt2, "--model", folder))


@pytest.mark.parametrize("program", [gpt2, bert, t5])
def test_programs_refuse_a_missing_model(program, refusal, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    assert re.match(
        "--model: .*absent' is no folder", refusal(program, "--model", tmp_path / "absent")
    )

    def not_found(*_):
        raise hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(hub, "hf_hub_download", not_found)
    assert re.match(f"--model: '{program.MODEL}' .* no connection", refusal(program))


def test_bert_refuses_bad_arguments(refusal, folder):
    assert re.match("--model: .*'gpt2', not 'bert'", refusal(bert, "--model", folder))
    assert refusal(bert, "--text", "a [MASK]", "none").startswith("--text has no [MASK]: 'none'")
