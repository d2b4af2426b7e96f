"""The two ways in which counting goes wrong: for one input, or before any."""

from __future__ import annotations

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


class SetupError(ValueError):
    """A tokenizer, option, file or run cannot be used. The message is one line and names the way out."""


def describe(error: BaseException) -> str:
    """Return an exception as one short line."""
    text = " ".join(str(error).split())[:400]
    if isinstance(error, TokenError | SetupError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_fault(error: BaseException) -> bool:
    """Tell a failure from a request to stop. A Rust panic is a failure, but not an `Exception`."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
