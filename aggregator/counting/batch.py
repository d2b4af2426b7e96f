"""Texts are counted many at a time. Whoever adds one to a batch keeps its `Count`, and reads that afterwards."""

from typing import Any

import msgspec

from shards.chat.messages import picked
from shards.counter import TokenCounter
from shards.errors import TokenError
from shards.inputs import Turn
from shards.text import Json

NO_TOKENIZER = TokenError("no_tokenizer", "there is no tokenizer")


class Count(msgspec.Struct, gc=False):
    item: Any
    result: int | TokenError = NO_TOKENIZER

    def tokens(self) -> int:
        if isinstance(self.result, TokenError):
            raise self.result
        return self.result


class Batch(list[Count]):
    def add(self, item: Any) -> Count:
        count = Count(item)
        self.append(count)
        return count

    def count_with(self, counter: TokenCounter) -> None:
        for count, result in zip(self, counter.count([count.item for count in self]), strict=True):
            count.result = result


def turn(question: str, answer: Json | None, body: Json) -> Turn:
    """Without an answer, it is the prompt that asks for one. It has the template of the request's `body`."""
    messages = [{"role": "user", "content": question}]
    if answer is not None:
        messages.append({"role": "assistant", **answer})
    fields = picked(body, "chat_template", "chat_template_kwargs")
    return Turn({"messages": messages, "add_generation_prompt": answer is None, **fields})


class TurnCount:
    """What the template adds for an assistant's message, over an empty one. `bare` is the message's text alone."""

    def __init__(self, batch: Batch, question: str, message: Json, bare: str, body: Json) -> None:
        self._whole = batch.add(turn(question, message, body))
        self._empty = batch.add(turn(question, {"content": ""}, body))
        self.bare = batch.add(bare)

    def added(self) -> int | None:
        """Return None if the template refuses the turn."""
        if isinstance(self._whole.result, int) and isinstance(self._empty.result, int):
            return max(0, self._whole.result - self._empty.result)
        return None


def tool_call(name: str, arguments: str, id: Any = None) -> Json:
    """Mistral's templates refuse an id that is not nine characters long."""
    return {"id": id or "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
