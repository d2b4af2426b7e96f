"""What Tokenlane must know of one API. Each API is a subclass in a file of its own, listed in `dialects.py`."""

from typing import Any, ClassVar

from aggregator.model.reply import Reply
from aggregator.model.usage import whole_number
from aggregator.streams.plain import Shape
from aggregator.streams.unread import Layout

Json = dict[str, Any]


class Dialect:
    """An instance reads one reply."""

    name: ClassVar[str]
    paths: ClassVar[tuple[str, ...]] = ()  # how the URLs of its generations end
    endings: ClassVar[tuple[bytes, ...]] = ()  # how its streams end. Callers often stop reading there, and never close.
    has_ending: ClassVar[bool] = True  # False where a whole stream just stops
    fields: ClassVar[Layout] = {}  # those of a frame that it reads, or knows to hold no output

    def __init__(self, reply: Reply, body: Json) -> None:
        """`body` is the request's, or empty."""
        self._reply = reply
        self._body = body
        reply.api = reply.api or self.name

    @classmethod
    def is_sent_to(cls, path: str, body: bytes | None) -> bool:
        """Tell whether a POST is a generation. `body` is None where the client streams or compresses it."""
        return path.endswith(cls.paths)

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        """Return a request of this API as one that the counter knows: a chat, completions, Responses or Messages body.

        `answered` says that the reply was in this dialect. Raises TokenError where only the server can count it.
        """
        return None

    @staticmethod
    def token_limit(body: Json) -> Any:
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


def inner(holder: Json, *names: str) -> Json:
    """Return the first of these fields that is an object, or an empty one."""
    for name in names:
        if isinstance(value := holder.get(name), dict):
            return value
    return {}


def sampling(body: Json) -> Json:
    """Return the object that has a request's `stop`, `ignore_eos` and `n`."""
    return inner(body, "sampling_params", "options", "parameters", "generationConfig", "generation_config") or body


def choices_of_a_prompt(body: Json) -> int:
    settings = sampling(body)
    for name in ("n", "n_cmpl", "candidateCount", "candidate_count"):
        if name in settings:
            return whole_number(settings[name]) or 1
    return 1


def prompts_in(prompt: Any) -> list[Any]:
    """A list of numbers is one prompt, of token ids."""
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def choices_asked(body: Json) -> int:
    prompt = body.get("prompt") or body.get("text") or body.get("input_ids")
    return len(prompts_in(prompt)) * choices_of_a_prompt(body)
