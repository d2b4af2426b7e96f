"""Records whose counts are known: in every tokenizer, " a" is one token."""

from tests.support import record


def usage(isl, osl, reasoning=None, cached=None):
    return {
        "prompt_tokens": isl,
        "completion_tokens": osl,
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def audited(id, isl=10, osl=20, more_in=0, more_out=0, finish_reason="length", **fields):
    """Return a record whose server counted `more_in` and `more_out` more tokens than the client does."""
    counted = usage(isl + more_in, osl + more_out, fields.pop("hidden", None))
    fields = {"request": {"prompt": " a" * isl}, "usage": counted, "finish_reason": finish_reason} | fields
    return record(str(id), tokens=osl, **fields)


def closed_loop(users, each, start_ms=0, **fields):
    """Return back-to-back requests of one second, with ten tokens each."""
    return [
        record(f"u{users}-{user}-{turn}", start_ms + 1000 * turn, 100, 100, 10, **fields)
        for user in range(users)
        for turn in range(each)
    ]


def message(data, code):
    (found,) = [warning["message"] for warning in data["warnings"] if warning["code"] == code]
    return found
