"""The server's own account of a request: its id and model, where its time went, and its speculative tokens."""

from typing import Any

from aggregator.model.reply import Account, under
from aggregator.model.usage import inner, whole_number
from shards.text import Json, mend

# The fields of a frame that may have figures. A run of frames has none.
FIELDS = frozenset({"metrics", "sglext", "meta_info", "timings", "prompt_eval_duration", "response"})
_LONGEST_NAME = 200


def _time(value: Any, ms: float = 1) -> float | None:
    """`ms` is the milliseconds in its unit."""
    return value * ms if type(value) in (int, float) and 0 <= value < 1e15 else None


def as_name(value: Any) -> str | None:
    return mend(value[:_LONGEST_NAME]) if value and type(value) is str else None


def take(account: Account, frame: Json) -> None:
    """Later figures replace earlier ones."""
    if account.id is None:
        holder = frame if "id" in frame else inner(frame, "message", "response", "meta_info")
        account.id = as_name(holder.get("id") or frame.get("responseId"))
        account.model = account.model or as_name(holder.get("model") or frame.get("model") or frame.get("modelVersion"))
    if FIELDS.isdisjoint(frame):
        return
    vllm = inner(frame, "metrics") or inner(inner(frame, "response"), "metrics")
    sglang = inner(frame, "meta_info")
    llama_cpp = inner(frame, "timings")
    began = _time(sglang.get("forward_entry_time"))
    ended = _time(sglang.get("prefill_finished_time"))
    account.queue_ms = _first(_time(sglang.get("queue_time"), 1000), _time(vllm.get("queue_time_ms")), account.queue_ms)
    account.prefill_ms = _first(
        _time(frame.get("prompt_eval_duration"), 1e-6),  # Ollama's
        _time(llama_cpp.get("prompt_ms")),
        _time(began and ended and ended - began, 1000),
        _time(vllm.get("time_to_first_token_ms")),  # from its scheduling
        account.prefill_ms,
    )
    details = under(frame, "sglext", "spec_tokens_details") or sglang
    each = details if isinstance(details, list) else [details]  # a list has each choice's
    _drafts(account, [vllm.get("speculative_decoding")], "num_draft_tokens", "num_accepted_draft_tokens")
    _drafts(account, each, "spec_num_proposed_drafts", "spec_num_correct_drafts")
    _drafts(account, [llama_cpp], "draft_n", "draft_n_accepted")


def _first(*times: float | None) -> float | None:
    return next((time for time in times if time is not None), None)


def _drafts(account: Account, holders: list[Any], drafted: str, accepted: str) -> None:
    counts = [whole_number(under(holder, name)) for holder in holders for name in (drafted, accepted)]
    known = [count for count in counts if count is not None]
    if known == counts and sum(known[1::2]) <= sum(known[::2]):
        account.drafted = sum(known[::2])
        account.accepted = sum(known[1::2])
