"""Serves prompts with a pretrained Llama, by continuous batching on a paged cache.

python -m examples.serve [--model NAME_OR_FOLDER] [--prompt TEXT ...] [--system TEXT | --plain]
                         [--tokens N] [--temperature T] [--seed S] [--sequences N] [--pages N]
                         [--page-size N] [--step-tokens N] [--dtype NAME] [--cache-dtype NAME]

llama.py has the model, batching.py the server, and chat.py the chat template.
"""

import argparse
import math
import sys
import time

import jax
from tqdm import tqdm

from examples import llama
from examples.batching import Request, Server
from examples.chat import Chat

QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name three kinds of fruit.",
    "What does a compiler do?",
    "Who wrote Hamlet?",
    "Give me one tip for sleeping well.",
]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default=llama.MODEL, help="a name or a folder; default: %(default)s")
    add("--prompt", nargs="+", action="extend", help="one or more texts; default: six questions")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--system", help="a system message, which all prompts share")
    style.add_argument("--plain", action="store_true", help="continue texts, with no chat template")
    add("--tokens", type=int, default=64, help="the longest answer; default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, for the likeliest token")
    add("--seed", type=int, default=0)
    add("--sequences", type=int, default=4, help="requests that run at once; default: %(default)s")
    add("--pages", type=int, help="in the pool; default: enough for the longest requests at once")
    add("--page-size", type=int, default=16, help="tokens in a page; default: %(default)s")
    add("--step-tokens", type=int, help="the most in a step; default: 64 on a CPU, or else 512")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16, but float32 on a CPU")
    add("--cache-dtype", choices=["float8_e4m3fn", "int8"], help="default: as --dtype")
    return parser


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in ("tokens", "sequences", "pages", "page_size", "step_tokens"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if not 0 <= options.temperature < math.inf:
        parser.error("--temperature must be finite and at least 0")
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}")
    if not all(text.strip() for text in options.prompt or []):
        parser.error("--prompt must not be empty")


def _server(
    model: llama.Llama, chat: Chat, prompts: list[list[int]], options: argparse.Namespace
) -> Server:
    context = model.config.max_position_embeddings
    longest = sorted(min(len(x) + options.tokens, context) for x in prompts)[-options.sequences :]
    return Server(
        model,
        sequences=len(longest),
        pages=options.pages or sum(math.ceil(length / options.page_size) for length in longest),
        page_size=options.page_size,
        step_tokens=options.step_tokens or (64 if jax.default_backend() == "cpu" else 512),
        end_tokens=chat.end_tokens,
        temperature=options.temperature,
        seed=options.seed,
        cache_dtype=options.cache_dtype,
    )


def _serve(server: Server, chat: Chat, texts: dict[Request, str]) -> None:
    """Prints each answer when it ends. The progress goes to the standard error."""
    start, totals = time.perf_counter(), server.totals
    with tqdm(total=len(texts), unit="request", postfix="compiling", miniters=0) as progress:
        while server.is_busy:
            ended = [request for request in server.step().writers.values() if request.is_done]
            for request in ended:
                cut = "" if request.answer[-1] in chat.end_tokens else " [...]"
                answer = chat.text(request.answer)
                progress.write(f"[{request.number + 1}] {texts[request]}\n{answer}{cut}\n")
            progress.set_postfix_str(
                f"{len(server.running)} running, {totals.written} tokens, "
                f"{server.cache.free_pages}/{server.cache.pages} pages free",
                refresh=False,
            )
            progress.update(len(ended))
    print(
        f"{totals.written} tokens written in {totals.steps} steps and "
        f"{time.perf_counter() - start:.1f} s, with compiling. Tokens computed: {totals.computed}. "
        f"Tokens shared: {totals.shared}. Preemptions: {totals.preemptions}.",
        file=sys.stderr,
    )


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    _check(parser, options)
    texts = options.prompt or QUESTIONS
    dtype = options.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    print(f"Loading {options.model}", file=sys.stderr)
    try:
        chat = Chat(options.model)
        if chat.template is None and not options.plain:
            raise ValueError(f"'{options.model}' has no chat template: pass --plain")
        prompts = [
            chat.plain(text) if options.plain else chat.question(text, options.system)
            for text in texts
        ]
        model = llama.load(options.model, dtype)
    except ValueError as error:
        parser.error(f"--model: {error}")
    try:
        server = _server(model, chat, prompts, options)
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        parser.error(f"cannot make a cache of these --pages and --page-size: {error}")

    requests = {}
    for number, (text, prompt) in enumerate(zip(texts, prompts, strict=True), 1):
        try:
            requests[server.submit(prompt, options.tokens)] = text
        except ValueError as error:
            parser.error(f"--prompt {number}, with --tokens {options.tokens}: {error}")
    _serve(server, chat, requests)


if __name__ == "__main__":
    main()
