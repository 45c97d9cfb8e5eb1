"""The pretrained examples: tiny random models, and the real ones beside transformers'."""

import dataclasses
import json
import os
import re
import sys

import jax
import numpy as np
import pytest

pytest.importorskip("flax")

from examples import bert, gpt2, pretrained

TOLERANCE = 1e-3
TINY = gpt2.Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=2, n_head=2, n_inner=24)
WORDS = ["<|endoftext|>", *(f"w{i}" for i in range(1, TINY.vocab_size))]
# GPT-2's logits exceed 100, and in technical text a few tokens amplify float32's rounding beyond
# the tolerance, in transformers' model too. Such text is compared in float64, and this in float32.
TEXT = (
    "The ferry left the harbour at seven in the morning, an hour later than the timetable had "
    "promised. Most of the passengers were farmers on their way to the market, and they sat on the "
    "lower deck among their baskets, talking about the price of wool and the long, dry summer. A "
    "girl of about twelve stood alone at the rail. She had never been to the mainland before, and "
    "she was determined to see it before anyone else did. Her grandfather, who had made the trip "
    "every week for forty years, was already asleep with his hat over his face. Halfway across, "
    "the wind turned to the north and a thick fog came down over the water. The captain slowed the "
    "engine and sounded the horn once a minute. Nobody spoke. Then, somewhere ahead of them, a "
    "church bell began to ring, and the old man opened his eyes. He listened for a moment, climbed "
    "the steps to the bridge, and told the captain that he was too far to the east. The captain "
    "looked at his instruments, looked at the old man, and turned the wheel. Twenty minutes later "
    "the lights of the town appeared exactly where they should have been. The girl wrote all of "
    "this down in a notebook that evening, and many years afterwards it became the first chapter "
    "of her first book. When people asked whether the story was true, she always said that she had "
    "invented only the fog."
)


def downloads(test):
    reason = "set JFLASH_PRETRAINED=1 to download GPT-2 and BERT (1 GB), and compare with torch"
    skip = pytest.mark.skipif(not os.environ.get("JFLASH_PRETRAINED"), reason=reason)
    return skip(pytest.mark.xdist_group("pretrained")(test))


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    difference = np.abs(np.asarray(actual) - expected).max()
    print(f"largest difference: {difference:.1e}")
    assert difference <= TOLERANCE


apply = jax.jit(lambda model, *arguments: model.apply(*arguments), static_argnums=0)


def logits_of(model, variables, *arguments):
    return np.asarray(apply(model, variables, *map(np.asarray, arguments)))


def pack(documents, padding):
    """One row of tokens, and its segment ids."""
    ids = np.repeat([*range(len(documents)), -1], [*map(len, documents), padding])
    return np.concatenate([*documents, [0] * padding])[None], ids[None]


def cached_logits(model, variables, tokens, sizes, segment_ids=None):
    """The logits of tokens that enter the cache in pieces of these sizes."""
    cache, pieces = gpt2.empty_cache(model, *tokens.shape), []
    for piece in np.split(tokens, np.cumsum(sizes)[:-1], 1):
        logits, cache = gpt2.extend(model, variables, cache, piece, segment_ids)
        pieces.append(logits)
    return np.concatenate(pieces, 1)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *map(str, arguments)])
        program.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(command, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit):
            command(*arguments)
        return capsys.readouterr().err.partition("error: ")[2]

    return run


def with_random_variables(model):
    """Large weights, so that every position and every key matters to the logits."""
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    return model, jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype(x.dtype), shapes)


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


@pytest.mark.parametrize("program", [gpt2, bert])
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


def torch_model(kind, name):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def torch_logits(model, tokens, **arrays):
    import torch

    arrays = {
        name: torch.tensor(np.int64(x)) for name, x in {"input_ids": tokens, **arrays}.items()
    }
    return model(**arrays).logits.numpy()


def prose(name):
    return np.array(pretrained.tokenizer(name).encode(TEXT).ids)


@pytest.fixture(scope="module")
def ours():
    return gpt2.load()


@pytest.fixture(scope="module")
def theirs():
    return torch_model("GPT2LMHeadModel", gpt2.MODEL)


@pytest.fixture(scope="module")
def their_bert():
    return torch_model("BertForMaskedLM", bert.MODEL)


@pytest.fixture(scope="module")
def tokens():
    return prose(gpt2.MODEL)[None]


@pytest.fixture(scope="module")
def full_pass(ours, tokens):
    return logits_of(*ours, tokens)


@downloads
def test_gpt2_matches_transformers(full_pass, theirs, tokens):
    assert_close(full_pass, torch_logits(theirs, tokens))


@downloads
def test_gpt2_matches_in_float64_where_float32_cannot(ours):
    from pydoc_data.topics import topics

    text, (model, variables) = " ".join(topics["calls"].split()), ours
    tokens = np.array([pretrained.tokenizer(gpt2.MODEL).encode(text).ids[:256]])
    with jax.enable_x64():
        got = logits_of(model, jax.tree.map(np.float64, variables), tokens)
    want = torch_logits(torch_model("GPT2LMHeadModel", gpt2.MODEL).double(), tokens)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-8)


@downloads
def test_packed_gpt2_matches_each_document_in_transformers(ours, theirs, tokens):
    documents = np.split(tokens[0], [150, 151, 190])
    expected = np.concatenate([torch_logits(theirs, [x])[0] for x in documents])
    assert_close(logits_of(*ours, *pack(documents, padding=20))[0, :-20], expected)


@downloads
def test_cached_gpt2_matches_the_full_pass(ours, theirs, tokens, full_pass):
    cached = cached_logits(*ours, tokens[:, :40], [32] + [1] * 8)
    assert_close(cached, full_pass[:, :40])
    assert_close(cached, torch_logits(theirs, tokens[:, :40]))


@downloads
def test_gpt2_program_writes_transformers_greedy_tokens(theirs, command):
    import torch

    texts = ["The quick brown fox jumps over the", "Attention is"]
    tokenizer, expected = pretrained.tokenizer(gpt2.MODEL), ""
    for text in texts:
        prompt = torch.tensor([tokenizer.encode(text).ids])
        (row,) = theirs.generate(prompt, max_new_tokens=12, do_sample=False).tolist()
        expected += tokenizer.decode(row) + "\n\n"
    assert command(gpt2, "--prompt", *texts, "--tokens", 12, "--temperature", 0) == expected


@downloads
def test_gpt2_loads_a_folder_from_transformers(ours, theirs, tmp_path):
    theirs.save_pretrained(tmp_path)
    model, variables = gpt2.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last folders.
    assert model.config == ours[0].config
    assert jax.tree.all(jax.tree.map(np.array_equal, variables, ours[1]))


@downloads
@pytest.mark.parametrize("program", [gpt2, bert])
def test_sizes_come_from_the_config(program, tmp_path):
    import torch
    import transformers

    kind, config = {
        gpt2: (transformers.GPT2LMHeadModel, gpt2.Config(50, 20, 24, 3, 4, 40, 0.1)),
        bert: (transformers.BertForMaskedLM, bert.Config(50, 20, 3, 24, 3, 4, 40, 0.1)),
    }[program]
    torch.manual_seed(0)
    model = kind(kind.config_class(**dataclasses.asdict(config))).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    model.save_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(50, size=(2, 20))
    assert_close(logits_of(*program.load(tmp_path), tokens), torch_logits(model, tokens))


@downloads
def test_padded_bert_matches_transformers(their_bert):
    first, *words = prose(bert.MODEL)[:200]
    end, mask = map(pretrained.tokenizer(bert.MODEL).token_to_id, ["[SEP]", "[MASK]"])
    tokens, lengths = bert.pad([[first, *x, mask, end] for x in np.split(words, [140, 143])])
    index = np.arange(tokens.shape[1])
    real, types = index < lengths[:, None], np.int32(index > lengths[:, None] // 2)
    expected = torch_logits(their_bert, tokens, attention_mask=real, token_type_ids=types)
    assert_close(logits_of(*bert.load(), tokens, lengths, types)[real], expected[real])


@downloads
def test_bert_program_fills_each_mask(their_bert, command, refusal):
    texts = ["The capital of France is [MASK].", "He [MASK] the door and turned on the [MASK]."]
    tokenizer, expected = pretrained.tokenizer(bert.MODEL), []
    for tokens in (np.array(tokenizer.encode(text).ids) for text in texts):
        logits = torch_logits(their_bert, [tokens])[0, tokens == tokenizer.token_to_id("[MASK]")]
        expected += map(tokenizer.id_to_token, logits.argmax(-1).tolist())
    assert expected[0] == "paris"
    assert re.findall(r"^ +(\w+) \d+%", command(bert, "--text", *texts), re.MULTILINE) == expected
    assert refusal(bert, "--text", "[MASK] " * 511).startswith("--text must fit the context, 512")
