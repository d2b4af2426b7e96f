"""Mistral's chats, through mistral-common. It lays out the control tokens, and leaves its texts to the engine."""

import functools
from typing import Any

from shards.chat.messages import Message, texts
from shards.errors import TokenError, describe
from shards.inputs import Prompt, Segment
from shards.text import Json

_TEXT = 0  # stands for a text among the control tokens. It is the id of <unk>, which no chat has.
_PASSED = ("tools", "continue_final_message", "reasoning_effort", "response_format")


class Mistral:
    def __init__(self, file: str) -> None:
        self._file = file
        self._segments: list[Segment] = []

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
        except ImportError:
            raise TokenError(
                "missing_package", "Mistral's chats need mistral-common: install Tokenlane with its 'mistral' extra"
            ) from None
        tokenizer: Any = MistralTokenizer.from_file(self._file)
        inner = tokenizer.instruct_tokenizer.tokenizer
        encode = inner.encode

        def collect(text: str, bos: bool, eos: bool) -> Any:
            self._segments.append((text, False))
            return [*encode("", bos, False), _TEXT, *encode("", False, eos)]

        inner.encode = collect
        return tokenizer

    def render(self, messages: list[Message], arguments: Json) -> Prompt:
        for message in messages:  # mistral-common would fetch an image
            content = message.get("content")
            if isinstance(content, list):
                texts([part for part in content if not (isinstance(part, dict) and part.get("type") == "thinking")])
        self._segments = []
        try:
            tokenizer = self._tokenizer  # which says so if the package is absent
            from mistral_common.protocol.instruct.request import ChatCompletionRequest

            passed = {name: arguments[name] for name in _PASSED if arguments.get(name)}
            controls = tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages, **passed)).tokens
        except TokenError:
            raise
        except Exception as error:
            raise TokenError("template_error", f"mistral-common refuses the chat: {describe(error)}") from None
        prompt = Prompt([])
        segments = iter(self._segments)
        for token in controls:
            if token == _TEXT:
                prompt.segments.append(next(segments))
            else:
                prompt.add_ids([token])
        return prompt


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Keep the last nine characters of each call's id, which is the length that Mistral takes."""

    def short(holder: Json, key: str) -> Json:
        return {**holder, key: holder[key][-9:]} if isinstance(holder.get(key), str) else holder

    return [
        {**message, "tool_calls": [short(call, "id") for call in message["tool_calls"]]}
        if message.get("tool_calls")
        else short(message, "tool_call_id")
        for message in messages
    ]
