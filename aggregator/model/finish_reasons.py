"""What each finish reason says of a reply."""

import re

# It reached a token limit, so that no end-of-sequence token was generated.
AT_LIMIT = (
    *("length", "max_tokens", "max_output_tokens", "MAX_TOKENS", "model_length", "limit", "CONTINUATION"),
    "model_context_window_exceeded",
)
_STOPPED = "stop end_turn stop_sequence eos eos_token end word completed complete finished done pause_turn compaction"
_CALLED = "tool_calls tool_call tool_use function_call"
# A content filter ends a reply, as a stop string does.
_FILTERED = (
    "content_filter content_filtered guardrail_intervened refusal sensitive safety recitation language blocklist spii "
    "prohibited_content image_safety image_prohibited_content image_recitation escalation model_armor repetition"
)
_FINISHED = frozenset(" ".join([*AT_LIMIT, _STOPPED, _CALLED, _FILTERED]).lower().split())
# The server gave up.
_BROKEN_OFF = re.compile(
    r"error|fail|abort|cancel|timeout|overload|malformed|insufficient_system_resource|pup_limited_disabled"
    r"|unexpected_tool_call|too_many_tool_calls|missing_thought_signature|^other$|^image_other$|^no_image$"
)


def is_finished(reason: str) -> bool:
    return reason.lower() in _FINISHED


def is_broken_off(reason: str) -> bool:
    return not is_finished(reason) and bool(_BROKEN_OFF.search(reason.lower()))
