"""Where a request's prompt parts from what an earlier request gave the server."""

from bisect import bisect_left
from contextlib import suppress

from msgspec import Struct

from aggregator.counting import hashing
from aggregator.model.record import Record
from aggregator.streams import dialects
from aggregator.streams.parse import parse
from shards.counter import TokenCounter
from shards.errors import TokenError
from shards.text import mend

_AROUND = 120  # characters


class Parting(Struct):
    """The texts are as the model reads them. Each of the last three is cut short."""

    earlier: str  # the request's id
    characters: int  # that the two share
    before: str  # the last of those
    theirs: str
    ours: str


def text_of(record: Record, counter: TokenCounter, with_reply: bool) -> str:
    """Raises TokenError."""
    body = dialects.decode_body(record.request)
    reply = parse(record, body)
    text = counter.text_of(dialects.prompt(body, reply.api))
    for choice in list(reply.choices.values())[: int(with_reply)]:
        turns = hashing.as_turn(choice, body)
        with suppress(TokenError):
            opening, whole = map(counter.text_of, turns) if turns else ("", choice.content.joined())
            text += whole[len(opening) :] if whole.startswith(opening) else ""
    return mend(text)


def between(earlier: str, theirs: str, ours: str) -> Parting:
    at = bisect_left(range(1, len(theirs) + 1), True, key=lambda size: not ours.startswith(theirs[:size]))
    return Parting(earlier, at, ours[max(at - _AROUND, 0) : at], theirs[at : at + _AROUND], ours[at : at + _AROUND])
