"""The two ways in which counting goes wrong: for one input, or before any."""

from collections.abc import Sequence
from typing import Any


class TokenError(ValueError):
    """One input cannot be counted or encoded.

    `code` is stable and meant for programs. `needed` is the length that an input over `max_tokens` has.
    """

    def __init__(self, code: str, message: str, needed: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.needed = needed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.needed)


Counts = Sequence[int | TokenError]
# What code raises on JSON of another shape than it expects.
MALFORMED = (TypeError, AttributeError, LookupError, ValueError)


class SetupError(ValueError):
    """A tokenizer, option, file or run cannot be used. The message is one line and names the way out.

    `code` is stable and meant for programs. Each has a subclass below.
    """

    code = "setup_failed"


class BadOption(SetupError):
    code = "bad_option"


class BadTokenizer(SetupError):
    code = "bad_tokenizer"


class BadFile(SetupError):
    code = "bad_file"


class BadRun(SetupError):
    code = "bad_run"


class BadQuery(SetupError):
    code = "bad_query"


class CannotWrite(SetupError):
    code = "cannot_write"


class MissingPackage(SetupError):
    code = "missing_package"


class WorkerFailed(SetupError):
    code = "worker_failed"


def describe(error: BaseException) -> str:
    """Return an exception as one short line."""
    text = " ".join(str(error).split())[:400]
    if isinstance(error, TokenError | SetupError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_fault(error: BaseException) -> bool:
    """Tell a failure from a request to stop. A Rust panic is a failure, but not an `Exception`."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
