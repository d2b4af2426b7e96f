"""The server's own counts."""

from typing import Any

import msgspec


def whole_number(value: Any) -> int | None:
    if type(value) is str and value.isdecimal() and len(value) < 13:  # as protobuf's JSON has 64-bit numbers
        value = int(value)
    return int(value) if type(value) in (int, float) and 0 <= value < 1 << 40 and value == int(value) else None


def _cache_shares(cached: Any, usage: dict[str, Any]) -> tuple[int, ...]:
    """Return what a gateway may leave out of `prompt_tokens`: the tokens read from a cache, written to it, or both."""
    names = "cache_creation_input_tokens", "cache_creation_tokens", "cache_write_tokens"
    read = whole_number(cached) or 0
    written = max(whole_number(usage.get(name)) or 0 for name in names)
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
                if figure or (figure == 0 and getattr(self, name) is None and name != "input"):
                    setattr(self, name, figure)

    def update(self, usage: Any) -> None:
        """Take a usage object of OpenAI's or Anthropic's APIs."""
        if not isinstance(usage, dict):
            return
        into = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        out = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        into = into if isinstance(into, dict) else usage
        out = out if isinstance(out, dict) else usage
        prompt = whole_number(usage.get("prompt_tokens"))
        if prompt is None and (prompt := whole_number(usage.get("input_tokens"))) is not None:
            # Anthropic's `input_tokens` is only the part of the prompt that met no cache.
            prompt += sum(whole_number(usage.get(f"cache_{use}_input_tokens")) or 0 for use in ("read", "creation"))
        output = whole_number(usage.get("completion_tokens", usage.get("output_tokens")))
        reasoning = whole_number(out.get("reasoning_tokens", out.get("thinking_tokens")))
        cached = into.get("cached_tokens", usage.get("cache_read_input_tokens", usage.get("prompt_cache_hit_tokens")))
        total = whole_number(usage.get("total_tokens"))
        if prompt and output is not None and total and total > prompt + output:
            apart = total - prompt - output
            if apart != reasoning and apart in _cache_shares(cached, usage | into):
                prompt += apart
            # xAI leaves reasoning out of the output, and Gemini's OpenAI endpoint does not even name it.
            elif apart == reasoning or not reasoning:
                output = output + apart
                reasoning = apart
        self.take(prompt, output, reasoning, cached)
