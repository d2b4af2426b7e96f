"""The counts that other tools make in their own way.

Each function adds a reply's texts to the batch, and returns what then writes their counts into the row. A count that
cannot be made stays null, and its definition falls back on the default's figure with that figure's source.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from aggregator.counting.batch import Batch, Count, TurnCount, tool_call
from aggregator.model.codes import Code
from aggregator.model.reply import Channel, Choice, Reply
from aggregator.model.row import Row
from aggregator.streams.dialect import prompts_in
from shards.errors import TokenError
from shards.inputs import Request
from shards.text import Json, dumps

Fill = Callable[[Row], None]


def _content(choice: Choice) -> Channel:
    """To other tools, a prompt that the server echoes is output."""
    return choice.with_echo or choice.content


def aiperf(body: Json, reply: Reply, batch: Batch) -> Fill:
    prompt = batch.add(_aiperf_prompt(body))
    texts: list[Count] = []
    for choice in reply.choices.values():
        answer = "".join(map(Channel.joined, [_content(choice), *choice.call_parts()]))
        texts += batch.add(choice.reasoning.joined()), batch.add(answer)

    def fill(row: Row) -> None:
        with suppress(TokenError):
            row.aiperf_isl = prompt.tokens()
        if row.osl_source in ("client", "estimate"):
            with suppress(TokenError):
                row.aiperf_osl = sum(text.tokens() for text in texts)

    return fill


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _texts(content: Any) -> list[Any]:
    """Take a text, or a list of texts and text blocks."""
    parts = content if isinstance(content, list) else [content]
    return [part.get("text") if isinstance(part, dict) else part for part in parts]


def _json(value: Any) -> str | None:
    return dumps(value).decode() if isinstance(value, dict) else None


def _message_texts(messages: list[Json]) -> Iterator[Any]:
    for message in messages:
        yield message.get("content")
        yield from (part.get("text") for part in _objects(message.get("content")))
        calls = _objects([call.get("function") for call in _objects(message.get("tool_calls"))])
        for call in [message] if message.get("type") == "function_call" else calls:
            yield from filter(None, (call.get("name"), call.get("arguments")))
        yield message.get("output") or None


def _tool_texts(tools: list[Json], messages: list[Json]) -> Iterator[Any]:
    """The tools come first, and then the calls and results of Anthropic's API."""
    for tool in _objects([part for each in tools for part in (each.get("function"), each)]):
        yield from (tool.get("name"), tool.get("description"), _json(tool.get("parameters")))
    for tool in tools:
        yield _json(tool.get("input_schema"))
    for message in messages:
        for block in _objects(message.get("content")):
            match block.get("type"):
                case "tool_use":
                    yield from (block.get("name"), _json(block.get("input")))
                case "tool_result":
                    yield from _texts(block.get("content"))


def _aiperf_prompt(body: Json) -> str | Request:
    """AIPerf renders no template: it joins every text of a request with spaces."""
    if messages := _objects(body.get("messages")) or _objects(body.get("input")):
        tools = filter(None, _tool_texts(_objects(body.get("tools")), messages))
        lead = filter(None, [body.get("instructions"), *_texts(body.get("system"))])
        texts = [*lead, *_message_texts(messages), *tools]
        return " ".join(text for text in texts if isinstance(text, str))
    texts = [body["input"]] if isinstance(body.get("input"), str) else prompts_in(body.get("prompt"))
    return " ".join(texts) if all(isinstance(text, str) for text in texts) else Request(body, "none")


def mlperf(body: Json, reply: Reply, batch: Batch) -> Fill:
    whole = []
    later = []
    for choice in reply.choices.values():
        channels = [_content(choice), *choice.channels()]
        if times := [min(channel.times) for channel in channels if channel.times]:
            whole.append(_as_mlperf(choice, None, batch))
            later.append(_as_mlperf(choice, min(times), batch))

    def fill(row: Row) -> None:
        if row.osl and row.osl_source in ("client", "estimate"):
            with suppress(TokenError):
                row.mlperf_osl = sum(tokens() for tokens in whole)
                if Code.NO_FIRST_CHUNK_TEXT not in (row.caveats or ""):
                    row.mlperf_later_tokens = sum(tokens() for tokens in later)

    return fill


def _as_mlperf(choice: Choice, skipped_ns: int | None, batch: Batch) -> Callable[[], int]:
    """A reply with reasoning or calls is counted as a turn or, where the template refuses that, as its bare text."""

    def text(channel: Channel) -> str:
        return "".join(text for time, text in zip(channel.times, channel.pieces(), strict=True) if time != skipped_ns)

    content = text(_content(choice))
    if not (choice.reasoning.texts or choice.calls):
        return batch.add(content).tokens
    reasoning = text(choice.reasoning)
    functions = [(text(call.name), text(call.arguments)) for call in choice.calls.values()]
    calls = [tool_call(*function) for function in functions if any(function)]
    bare = "\n".join(filter(None, (content, reasoning, dumps(calls).decode() if calls else "")))
    message = {"content": content, "reasoning_content": reasoning or None, "tool_calls": calls}
    turn = TurnCount(batch, "", message, bare, {})

    def tokens() -> int:
        added = turn.added()
        return turn.bare.tokens() if added is None else added

    return tokens


RECOUNTS = {"aiperf": aiperf, "mlperf": mlperf}
