"""What Tokenlane must know of one API. Each API is a subclass in a file of its own, listed in `dialects.py`."""

from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from aggregator.model.reply import Reply
from aggregator.model.usage import count_of, inner
from aggregator.streams.plain import Shape
from aggregator.streams.unread import Layout
from shards.text import Json

_SAMPLING = ("sampling_params", "options", "parameters", "generationConfig", "generation_config")


class Dialect(msgspec.Struct):
    """An instance reads one reply."""

    name: ClassVar[str]
    paths: ClassVar[tuple[str, ...]] = ()  # how the URLs of its generations end
    body_marks: ClassVar[tuple[bytes, ...]] = (b"",)  # where other services have such paths too, its body has one
    limit_fields: ClassVar[tuple[tuple[str, ...], ...]] = ()  # the keys that lead to a request's token limit
    endings: ClassVar[tuple[bytes, ...]] = ()  # how its streams end. Callers often stop reading there, and never close.
    has_ending: ClassVar[bool] = True  # False where a whole stream just stops
    fields: ClassVar[Layout] = {}  # those of a frame that it reads, or knows to hold no output

    reply: Reply
    body: Json  # the request's, or empty

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        """Return a request of this API as one that the counter knows: a chat, completions, Responses or Messages body.

        `answered` says that the reply was in this dialect. Raises TokenError where only the server can count it.
        """
        return None

    @staticmethod
    def owns(frame: Json) -> bool:
        """Tell whether a frame, or a whole response, is of this API."""
        return False

    def add(self, time: int, frame: Json) -> Shape | None:
        """Add a frame that it owns. Return the shape of a run of frames that may follow, to have them read faster."""
        raise NotImplementedError

    def close(self) -> None:
        """There are no more frames."""


def total(holders: Iterable[Json], name: str) -> int:
    return sum(count_of(holder, name) for holder in holders)


def sampling(body: Json) -> Json:
    """Return the object that has a request's `stop`, `ignore_eos` and `n`."""
    return body if body.keys().isdisjoint(_SAMPLING) else inner(body, *_SAMPLING) or body


def choices_of_a_prompt(body: Json) -> int:
    settings = sampling(body)
    for name in ("n", "n_cmpl", "candidateCount", "candidate_count"):
        if name in settings:
            return count_of(settings, name) or 1
    return 1


def prompts_in(prompt: Any) -> list[Any]:
    """A list of numbers is one prompt, of token ids."""
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


def choices_asked(body: Json) -> int:
    prompt = body.get("prompt") or body.get("text") or body.get("input_ids")
    return choices_of_a_prompt(body) * (len(prompts_in(prompt)) if prompt else 1)
