"""Texts are counted many at a time. Whoever adds one to a batch keeps its `Count`, and reads that afterwards."""

from typing import Any

import msgspec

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


class TurnCount:
    """What the template adds for an assistant's message, over an empty one. `bare` is the message's text alone."""

    def __init__(self, batch: Batch, question: str, message: Json, bare: str, **fields: Any) -> None:
        def turn(answer: Json) -> Count:
            messages = [{"role": "user", "content": question}, {"role": "assistant", **answer}]
            return batch.add(Turn({"messages": messages, "add_generation_prompt": False, **fields}))

        self._whole = turn(message)
        self._empty = turn({"content": ""})
        self.bare = batch.add(bare)

    def added(self) -> int | None:
        """Return None if the template refuses the turn."""
        if isinstance(self._whole.result, int) and isinstance(self._empty.result, int):
            return max(0, self._whole.result - self._empty.result)
        return None


def tool_call(name: str, arguments: str) -> Json:
    """Mistral's templates refuse an id that is not nine characters long."""
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
