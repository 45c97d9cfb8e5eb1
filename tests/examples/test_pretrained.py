"""The GPT-2, BERT and T5 examples with their pretrained weights, beside those of `transformers`."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import bert, gpt2, pretrained, t5
from tests.support.models import assert_close, cached_logits, logits_of, pack

pytestmark = [pytest.mark.needs("JFLASH_PRETRAINED"), pytest.mark.xdist_group("pretrained")]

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


def test_gpt2_matches_transformers(full_pass, theirs, tokens):
    assert_close(full_pass, torch_logits(theirs, tokens))


def test_gpt2_matches_in_float64_where_float32_cannot(ours):
    from pydoc_data.topics import topics

    text, (model, variables) = " ".join(topics["calls"].split()), ours
    tokens = np.array([pretrained.tokenizer(gpt2.MODEL).encode(text).ids[:256]])
    with jax.enable_x64():
        got = logits_of(model, jax.tree.map(np.float64, variables), tokens)
    want = torch_logits(torch_model("GPT2LMHeadModel", gpt2.MODEL).double(), tokens)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-8)


def test_packed_gpt2_matches_each_document_in_transformers(ours, theirs, tokens):
    documents = np.split(tokens[0], [150, 151, 190])
    expected = np.concatenate([torch_logits(theirs, [x])[0] for x in documents])
    assert_close(logits_of(*ours, *pack(documents, padding=20))[0, :-20], expected)


def test_cached_gpt2_matches_the_full_pass(ours, theirs, tokens, full_pass):
    cached = cached_logits(*ours, tokens[:, :40], [32] + [1] * 8)
    assert_close(cached, full_pass[:, :40])
    assert_close(cached, torch_logits(theirs, tokens[:, :40]))


def test_gpt2_program_writes_transformers_greedy_tokens(theirs, command):
    import torch

    texts = ["The quick brown fox jumps over the", "Attention is"]
    tokenizer, expected = pretrained.tokenizer(gpt2.MODEL), ""
    for text in texts:
        prompt = torch.tensor([tokenizer.encode(text).ids])
        (row,) = theirs.generate(prompt, max_new_tokens=12, do_sample=False).tolist()
        expected += tokenizer.decode(row) + "\n\n"
    assert command(gpt2, "--prompt", *texts, "--tokens", 12, "--temperature", 0) == expected


def test_gpt2_loads_a_folder_from_transformers(ours, theirs, tmp_path):
    theirs.save_pretrained(tmp_path)
    model, variables = gpt2.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last folders.
    assert model.config == ours[0].config
    assert jax.tree.all(jax.tree.map(np.array_equal, variables, ours[1]))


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


def test_padded_bert_matches_transformers(their_bert):
    first, *words = prose(bert.MODEL)[:200]
    end, mask = map(pretrained.tokenizer(bert.MODEL).token_to_id, ["[SEP]", "[MASK]"])
    tokens, lengths = bert.pad([[first, *x, mask, end] for x in np.split(words, [140, 143])])
    index = np.arange(tokens.shape[1])
    real, types = index < lengths[:, None], np.int32(index > lengths[:, None] // 2)
    expected = torch_logits(their_bert, tokens, attention_mask=real, token_type_ids=types)
    assert_close(logits_of(*bert.load(), tokens, lengths, types)[real], expected[real])


def test_bert_program_fills_each_mask(their_bert, command, refusal):
    texts = ["The capital of France is [MASK].", "He [MASK] the door and turned on the [MASK]."]
    tokenizer, expected = pretrained.tokenizer(bert.MODEL), []
    for tokens in (np.array(tokenizer.encode(text).ids) for text in texts):
        logits = torch_logits(their_bert, [tokens])[0, tokens == tokenizer.token_to_id("[MASK]")]
        expected += map(tokenizer.id_to_token, logits.argmax(-1).tolist())
    assert expected[0] == "paris"
    assert re.findall(r"^ +(\w+) \d+%", command(bert, "--text", *texts), re.MULTILINE) == expected
    assert refusal(bert, "--text", "[MASK] " * 511).startswith("--text must fit the context, 512")


@pytest.fixture(scope="module")
def our_t5():
    return t5.load()


@pytest.fixture(scope="module")
def their_t5():
    return torch_model("T5ForConditionalGeneration", t5.MODEL)


@pytest.fixture(scope="module")
def t5_batch():
    """Sources, targets and the sources' lengths. Both reach into the last bucket of distances."""
    tokens = prose(t5.MODEL)
    source, lengths = bert.pad([tokens[:200], tokens[200:203], tokens[203:260]])
    target = np.stack([tokens[start : start + 130] for start in (0, 60, 120)])
    target[:, 0] = t5.Config.decoder_start_token_id
    return source, target, lengths


def t5_arguments(source, target, lengths):
    is_real = np.arange(source.shape[1]) < lengths[:, None]
    return {"input_ids": source, "attention_mask": is_real, "decoder_input_ids": target}


def test_padded_t5_matches_transformers(our_t5, their_t5, t5_batch):
    expected = torch_logits(their_t5, t5_batch[0], **t5_arguments(*t5_batch))
    assert_close(logits_of(*our_t5, *t5_batch), expected)


def test_t5s_tables_get_the_gradients_of_transformers(our_t5, their_t5, t5_batch):
    import torch

    model, variables = our_t5
    target = t5_batch[1]
    stacks = "encoder", "decoder"

    def loss(tables, params):
        params = params | {name: params[name] | {"table": tables[name]} for name in stacks}
        chances = jax.nn.log_softmax(model.apply({"params": params}, *t5_batch)[:, :-1])
        return -jnp.take_along_axis(chances, target[:, 1:, None], -1).mean()

    params = variables["params"]
    found = jax.jit(jax.grad(loss))({name: params[name]["table"] for name in stacks}, params)

    path = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    tables = {f"{x}.{path}": their_t5.get_parameter(f"{x}.{path}").clone() for x in stacks}
    leaves = [table.requires_grad_() for table in tables.values()]
    arguments = {name: torch.tensor(np.int64(x)) for name, x in t5_arguments(*t5_batch).items()}
    logits = torch.func.functional_call(their_t5, tables, kwargs=arguments).logits
    labels = arguments["decoder_input_ids"][:, 1:]
    their_loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels)
    for name, expected in zip(stacks, torch.autograd.grad(their_loss, leaves), strict=True):
        # The gradients are far below 1, so they are compared as shares of the largest.
        largest = expected.abs().max().item()
        assert_close(found[name] / largest, expected.numpy() / largest)


def test_t5_program_writes_transformers_greedy_tokens(their_t5, command):
    import torch

    texts = ["translate English to German: The house is wonderful.", f"summarize: {TEXT}"]
    tokenizer = pretrained.tokenizer(t5.MODEL)
    expected = []
    for text in texts:
        source = torch.tensor([tokenizer.encode(text).ids])
        (row,) = their_t5.generate(source, max_new_tokens=40, do_sample=False).tolist()
        expected.append(tokenizer.decode(row))
    assert expected[0] == "Das Haus ist wunderbar."
    assert command(t5, "--text", *texts, "--tokens", 40).splitlines() == expected


def test_t5s_sizes_come_from_the_config(tmp_path):
    import torch
    import transformers

    config = transformers.T5Config(
        **dataclasses.asdict(t5.Config(50, 24, 8, 40, 2, 3, 4, 8, 13, 0.1))
    )
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    model.save_pretrained(tmp_path)
    source, target = np.random.default_rng(0).integers(50, size=(2, 2, 20))
    expected = torch_logits(model, source, decoder_input_ids=target)
    assert_close(logits_of(*t5.load(tmp_path), source, target), expected)
