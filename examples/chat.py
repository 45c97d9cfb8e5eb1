"""Turns prompts into a chat model's tokens, and its answers into text."""

import datetime
from collections.abc import Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from examples import pretrained


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    """A model's tokenizer, chat template and end tokens. A base model's `template` is None."""

    def __init__(self, source: pretrained.Source) -> None:
        self._tokenizer = pretrained.tokenizer(source)
        settings = pretrained.settings(source, "tokenizer_config.json")
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = pretrained.text(source, "chat_template.jinja") or settings.get("chat_template")
        if isinstance(template, list):
            template = {named["name"]: named["template"] for named in template}.get("default")
        self.template: str | None = template

        # A chat model often ends its turn with a token that only one of these files names.
        ends: list[Any] = [self._tokenizer.token_to_id(self._special.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            found = pretrained.settings(source, name).get("eos_token_id")
            ends += found if isinstance(found, list) else [found]
        self.end_tokens = frozenset(token for token in ends if token is not None)

    def plain(self, text: str) -> list[int]:
        """The tokens of a text for the model to continue."""
        return list(self._tokenizer.encode(text).ids)

    def question(self, text: str, system: str | None = None) -> list[int]:
        """The tokens of a conversation in which it is the model's turn to answer."""
        if self.template is None:
            raise ValueError("the model has no chat template")
        messages = [] if system is None else [{"role": "system", "content": system}]
        # The template is a program that came with the model, so it runs in a sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            conversation = environment.from_string(self.template).render(
                self._special,
                messages=[*messages, {"role": "user", "content": text}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
            )
        except Exception as error:  # As a program, it can raise anything.
            raise ValueError(f"the chat template failed: {error}") from error
        # The template writes the special tokens itself.
        return list(self._tokenizer.encode(conversation, add_special_tokens=False).ids)

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token not in self.end_tokens])
