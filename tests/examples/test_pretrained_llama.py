"""The serving example, beside the Llama of `transformers`."""

import re

import pytest

from examples import batching, chat, llama, serve
from tests.support import serving
from tests.support.models import assert_close

pytestmark = [pytest.mark.needs("JFLASH_PRETRAINED"), pytest.mark.xdist_group("pretrained")]

SYSTEM = (
    "You are the guide on a ferry that crosses to the mainland twice a day. Answer the passengers "
    "politely, in plain words, and say so when you do not know."
)
QUESTIONS = [
    "Why is the sea salty?",
    "What is the capital of France?",
    "My grandfather says that a ship's horn is sounded once a minute in fog, and that in his day "
    "the captain steered by the church bells. How do ships find their way in fog today, and what "
    "happens if their instruments fail?",
    "Name three kinds of fish.",
    "What is 12 times 12?",
]
SIZES = {"sequences": 3, "pages": 8, "page_size": 16, "step_tokens": 32}


@pytest.fixture(scope="module")
def theirs():
    import transformers

    return transformers.LlamaForCausalLM.from_pretrained(
        llama.MODEL, attn_implementation="eager", dtype="float32"
    ).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(llama.MODEL)


def their_prompt(tokenizer, question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def check(served, theirs):
    import torch

    for request, logits in served.items():
        want = theirs(torch.tensor([request.tokens])).logits[0].numpy()
        assert_close(logits, serving.of_the_answer(request, want))


def test_requests_that_join_and_leave_match_transformers(theirs):
    """The prompts need several chunks, share pages, and do not fit into the pool at once."""
    ours = chat.Chat(llama.MODEL)
    server = batching.Server(llama.load(), **SIZES, end_tokens=ours.end_tokens)
    arrivals = [
        (step, ours.question(question, SYSTEM), 24)
        for step, question in zip([0, 0, 5, 12, 20], QUESTIONS, strict=True)
    ]
    served = serving.run(server, arrivals, cancellations={20: 0})
    check(served, theirs)
    print(server.totals, [(x.prompt_length, len(x.answer)) for x in served])
    cancelled, ended, *_ = served
    assert 0 < len(cancelled.answer) < 24
    assert ended.answer[-1] in ours.end_tokens
    assert server.totals.shared >= 4 * 32
    assert server.totals.preemptions > 0


def test_the_program_writes_transformers_greedy_answers(theirs, tokenizer, command):
    import torch

    expected = []
    for number, question in enumerate(QUESTIONS[:3], 1):
        prompt = their_prompt(tokenizer, question)
        assert chat.Chat(llama.MODEL).question(question, SYSTEM) == prompt
        (row,) = theirs.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)
        answer = tokenizer.decode(row[len(prompt) :], skip_special_tokens=True)
        cut = "" if row[-1] == tokenizer.eos_token_id else " [...]"
        expected.append(f"[{number}] {question}\n{answer}{cut}\n\n")
    flags = [x for name, size in SIZES.items() for x in (f"--{name.replace('_', '-')}", size)]
    printed = command(serve, "--system", SYSTEM, "--prompt", *QUESTIONS[:3], "--tokens", 10, *flags)
    assert sorted(re.split(r"(?m)^(?=\[\d\] )", printed)[1:]) == expected


@pytest.mark.parametrize("rope", [serving.LLAMA_3_ROPE, {"rope_type": "linear", "factor": 3.0}])
def test_a_sharded_folder_from_transformers_with_scaled_rope(rope, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_dict(serving.CONFIG | {"rope_scaling": dict(rope)})
    theirs = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    server = batching.Server(llama.load(tmp_path), **SIZES)
    check(serving.run(server, [(0, [*range(32), *range(28)], 1), (0, range(9), 1)]), theirs)
