"""The counts that other tools make in their own way.

Each function adds a record's texts to the batch, and returns what then writes their counts into the row. A count that
cannot be made stays null, and its definition falls back on the default's figure with that figure's source.
"""

from collections.abc import Callable, Iterator
from typing import Any

from aggregator.counting.calls import turn
from aggregator.model.codes import Code
from aggregator.model.record import Record
from aggregator.model.reply import Channel, Choice
from aggregator.model.row import Row
from aggregator.streams import dialects
from aggregator.streams.parse import parse
from shards.errors import Counts, TokenError
from shards.inputs import Request
from shards.text import dumps

Fill = Callable[[Row, Counts], None]


def _add(batch: list[Any], items: list[Any]) -> slice:
    batch += items
    return slice(len(batch) - len(items), len(batch))


def _sum(counts: Counts) -> int | None:
    whole = [count for count in counts if isinstance(count, int)]
    return sum(whole) if len(whole) == len(counts) else None


def aiperf(record: Record, batch: list[Any]) -> Fill:
    try:
        prompt = _add(batch, _aiperf_prompt(dialects.decode_body(record.request)))
    except TokenError:
        prompt = None
    texts: list[str] = []
    for choice in parse(record).choices.values():
        texts += choice.reasoning.joined(), "".join(channel.joined() for channel in choice.answers())
    reply = _add(batch, texts)

    def fill(row: Row, counts: Counts) -> None:
        row.aiperf_isl = _sum(counts[prompt]) if prompt else None
        row.aiperf_osl = _sum(counts[reply]) if row.osl_source in ("client", "estimate") else None

    return fill


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _aiperf_prompt(body: dict[str, Any]) -> list[Any]:
    """AIPerf renders no template: it joins every text of a request with spaces."""
    if messages := _objects(body.get("messages")) or _objects(body.get("input")):
        tools = _objects(body.get("tools"))
        lead = filter(None, [body.get("instructions"), *_texts(body.get("system"))])
        texts = [*lead, *_message_texts(messages), *_tool_texts(tools), *_anthropic_texts(messages, tools)]
        return [" ".join(text for text in texts if isinstance(text, str))]
    if isinstance(body.get("input"), str):
        return [body["input"]]
    prompt = body.get("prompt")
    texts = prompt if isinstance(prompt, list) and prompt else [prompt]
    return [" ".join(texts)] if all(isinstance(text, str) for text in texts) else [Request(body, "none")]


def _texts(content: Any) -> list[Any]:
    """Take a text, or a list of texts and text blocks."""
    parts = content if isinstance(content, list) else [content]
    return [part.get("text") if isinstance(part, dict) else part for part in parts]


def _anthropic_texts(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> Iterator[Any]:
    yield from (dumps(schema).decode() for schema in _objects([tool.get("input_schema") for tool in tools]))
    for block in (block for message in messages for block in _objects(message.get("content"))):
        if block.get("type") == "tool_use":
            yield block.get("name") or None
            yield from (dumps(arguments).decode() for arguments in _objects([block.get("input")]))
        elif block.get("type") == "tool_result":
            yield from filter(None, _texts(block.get("content")))


def _message_texts(messages: list[dict[str, Any]]) -> Iterator[Any]:
    for message in messages:
        yield message.get("content")
        yield from (part.get("text") for part in _objects(message.get("content")))
        calls = _objects([call.get("function") for call in _objects(message.get("tool_calls"))])
        for call in [message] if message.get("type") == "function_call" else calls:
            yield from filter(None, (call.get("name"), call.get("arguments")))
        yield message.get("output") or None


def _tool_texts(tools: list[dict[str, Any]]) -> Iterator[Any]:
    for tool in _objects([part for each in tools for part in (each.get("function"), each)]):
        yield from filter(None, (tool.get("name"), tool.get("description")))
        if isinstance(tool.get("parameters"), dict):
            yield dumps(tool["parameters"]).decode()


def mlperf(record: Record, batch: list[Any]) -> Fill:
    choices = [(choice, times[0]) for choice in parse(record).choices.values() if (times := choice.chunks()[0])]
    whole = [_add(batch, _mlperf_inputs(choice, None)) for choice, _ in choices]
    later = [_add(batch, _mlperf_inputs(choice, first)) for choice, first in choices]
    knows_first = not (record.outline and Code.NO_FIRST_CHUNK_TEXT in record.outline.caveats)

    def fill(row: Row, counts: Counts) -> None:
        if row.osl and row.osl_source in ("client", "estimate"):
            row.mlperf_osl = _sum([_mlperf_tokens(counts[at]) for at in whole])
            row.mlperf_later_tokens = _sum([_mlperf_tokens(counts[at]) for at in later]) if knows_first else None

    return fill


def _mlperf_inputs(choice: Choice, skipped_ns: int | None) -> list[Any]:
    """Return the reply's text and, if it has reasoning or calls, a chat that ends in it and one that ends empty."""

    def text(channel: Channel) -> str:
        return "".join(text for time, text in zip(channel.times, channel.pieces(), strict=True) if time != skipped_ns)

    content = text(choice.content)
    reasoning = text(choice.reasoning)
    if not (choice.reasoning.texts or choice.calls):
        return [content]
    functions = [{"name": text(call.name), "arguments": text(call.arguments)} for call in choice.calls.values()]
    calls = [{"id": "call00000", "type": "function", "function": each} for each in functions if any(each.values())]
    bare = "\n".join(filter(None, (content, reasoning, dumps(calls).decode() if calls else "")))
    whole = turn("", {}, content=content, reasoning_content=reasoning or None, tool_calls=calls)
    return [bare, whole, turn("", {}, content="")]


def _mlperf_tokens(counts: Counts) -> int | TokenError:
    """Where the template refuses the turn, MLPerf counts its bare text."""
    match counts:
        case [_, int(turn), int(empty)]:
            return max(0, turn - empty)
    return counts[0]


RECOUNTS: dict[str, Callable[[Record, list[Any]], Fill]] = {"aiperf": aiperf, "mlperf": mlperf}
