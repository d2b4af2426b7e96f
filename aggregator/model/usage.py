"""The server's own counts."""

from typing import Any

import msgspec

from shards.text import Json


def whole_number(value: Any) -> int | None:
    if type(value) is str and value.isdecimal() and len(value) < 13:  # as protobuf's JSON has 64-bit numbers
        value = int(value)
    if type(value) in (int, float) and 0 <= value < 1 << 40 and value == int(value):
        return int(value)
    return None


def count_of(holder: Json, name: str) -> int:
    """Return a field that is a count, or else 0."""
    return whole_number(holder.get(name)) or 0


def inner(holder: Json, *names: str) -> Json:
    """Return the first of these fields that is an object, or an empty one."""
    for name in names:
        value = holder.get(name)
        if isinstance(value, dict):
            return value
    return {}


def _cache_shares(cached: Any, usage: Json) -> tuple[int, ...]:
    """Return what a gateway may leave out of `prompt_tokens`: the tokens read from a cache, written to it, or both."""
    names = "cache_creation_input_tokens", "cache_creation_tokens", "cache_write_tokens"
    read = whole_number(cached) or 0
    written = max(count_of(usage, name) for name in names)
    return read, written, read + written


class Usage(msgspec.Struct, gc=False):
    input: int | None = None
    output: int | None = None  # all that was generated, with reasoning
    reasoning: int | None = None
    cached: int | None = None

    def take(self, input: Any, output: Any, reasoning: Any = None, cached: Any = None) -> None:
        """Later figures replace earlier ones, but a zero never replaces a count, and all zeros are no usage."""
        figures = [whole_number(value) for value in (input, output, reasoning, cached)]
        if any(figures) or self.input or self.output:
            for name, figure in zip(self.__struct_fields__, figures, strict=True):
                is_unknown = getattr(self, name) is None
                if figure or (is_unknown and name != "input"):  # no prompt is empty
                    setattr(self, name, figure)

    def update(self, usage: Any) -> None:
        """Take a usage object of OpenAI's or Anthropic's APIs."""
        if not isinstance(usage, dict):
            return
        of_input = inner(usage, "prompt_tokens_details") or inner(usage, "input_tokens_details") or usage
        of_output = inner(usage, "completion_tokens_details") or inner(usage, "output_tokens_details") or usage
        prompt = whole_number(usage.get("prompt_tokens"))
        uncached = whole_number(usage.get("input_tokens"))  # Anthropic's is only the part that met no cache
        if prompt is None and uncached is not None:
            prompt = (
                uncached + count_of(usage, "cache_read_input_tokens") + count_of(usage, "cache_creation_input_tokens")
            )
        output = whole_number(usage.get("completion_tokens", usage.get("output_tokens")))
        reasoning = whole_number(of_output.get("reasoning_tokens", of_output.get("thinking_tokens")))
        cache_read = usage.get("cache_read_input_tokens", usage.get("prompt_cache_hit_tokens"))
        cached = of_input.get("cached_tokens", cache_read)
        total = count_of(usage, "total_tokens")
        if prompt and output is not None and total > prompt + output:
            left_out = total - prompt - output
            if left_out != reasoning and left_out in _cache_shares(cached, usage | of_input):
                prompt += left_out
            # xAI leaves reasoning out of the output, and Gemini's OpenAI endpoint does not even name it.
            elif left_out == reasoning or not reasoning:
                output += left_out
                reasoning = left_out
        self.take(prompt, output, reasoning, cached)
