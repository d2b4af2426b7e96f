"""The audit: why the client's count of a request differs from the server's, and a warning where nothing explains it.

The final report judges all its requests, and the live lane its latest, by the same rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from aggregator.model import warnings
from aggregator.model.columns import Floats, Ints, Mask, equals, numbers, whole
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.model.formulas import REASONING_MARKERS
from aggregator.model.warnings import Notice
from aggregator.model.words import some
from shards import gil
from shards.options import SERVERS

EXAMPLES = 5
CAUSES = {
    "end_of_sequence": "end-of-sequence token",
    "server_rules": "the server's way of building prompts",
    "template_offset": "constant offset",
    "hidden_reasoning": "hidden reasoning",
    "reasoning_markers": "reasoning markers",
    "tool_call_rewriting": "tool-call rewriting",
    "retokenization_drift": "retokenization drift",
    "unexplained": "unexplained",
}
_CODES = {cause: code for code, cause in enumerate(["absent", "equal", *CAUSES])}

FEWEST = 3  # two requests can differ alike by chance
_MOST_OFFSETS = 3  # with and without a system prompt, or tools
# The largest offset that is believed of texts of one length, of several, and at all. The same text sent again differs
# alike under any tokenizer, so a larger offset needs more evidence.
MOST_OFFSET = 1024
_PROMPT_OFFSETS = 32, 128, MOST_OFFSET
_REPLY_OFFSETS = 4, 8, 8  # such as an empty <think> block that the server strips
_MANY_LENGTHS = 8
_RARE = 0.1  # of the requests
# A model may emit tokens that encoding their text would not give. All replies may drift a little, and a few far.
_DRIFT_TOKENS, _DRIFT, _FAR_DRIFT = 2, 0.03, 0.15
_CALL_WRAPPER = 32


class Facts(NamedTuple):
    """An entry for each request. The client's counts are NaN where they cannot be compared."""

    isl: Floats
    server_isl: Floats
    osl: Floats
    server_osl: Floats
    hidden: Floats
    reasoning: Floats
    called: Floats
    choices: Floats
    stopped: Floats  # 1 if the model may have ended the reply itself
    agrees: Floats  # a bit for each of SERVERS whose rules give the server's ISL; NaN where that was not checked


def facts(table: pa.Table) -> Facts:
    """`table` is as `evaluate` returns it."""
    ok = equals(table, "status", "ok")
    return Facts(
        np.where(ok, numbers(table, "client_isl"), np.nan),
        numbers(table, "server_isl"),
        np.where(ok, numbers(table, "client_osl"), np.nan),
        numbers(table, "server_osl"),
        numbers(table, "hidden_reasoning_tokens"),
        numbers(table, "reasoning_tokens"),
        numbers(table, "tool_call_tokens"),
        np.maximum(whole(table, "choices"), 1.0),
        np.where(equals(table, "finish_reason", *AT_LIMIT), 0.0, 1.0),
        _agreements(table["isl_agrees_with"]),
    )


def _agreements(names: pa.ChunkedArray) -> Floats:
    bits = np.full(len(names), np.nan)
    if names.null_count < len(names):
        checked = np.flatnonzero(names.is_valid().to_numpy())
        bits[checked] = [
            sum(1 << SERVERS.index(it) for it in each.split() if it in SERVERS)
            for each in names.drop_null().to_pylist()
        ]
    return bits


class Side(msgspec.Struct):
    """The verdict on each request's ISL, or on its OSL."""

    client: Floats
    server: Floats
    codes: Ints
    advice: str | None = None  # which server's rules account for the differences

    def has(self, cause: str) -> Mask:
        mask: Mask = self.codes == _CODES[cause]
        return mask

    @property
    def compared(self) -> Mask:
        return ~self.has("absent")

    def worst(self, among: Mask) -> list[int]:
        at = np.flatnonzero(among)
        order = (-np.abs(self.server[at] - self.client[at])).argsort(kind="stable")
        return [int(index) for index in at[order[:EXAMPLES]]]


def _side(client: Floats, server: Floats, causes: dict[str, Mask]) -> Side:
    """A request takes the first cause that fits it."""
    codes = np.full(len(client), _CODES["unexplained"])
    for cause, fits in reversed(({"absent": np.isnan(client + server), "equal": client == server} | causes).items()):
        codes[fits] = _CODES[cause]
    return Side(client, server, codes)


def _offsets(excess: Floats, lengths: Floats, limits: tuple[int, int, int], vouched: bool = False) -> Mask:
    """Mark the differences that are constant. A wrong tokenizer's may cluster, but they scatter by a token or two.

    `vouched` says that other counts show the tokenizer to be right.
    """
    of_one, of_several, largest = limits
    found, differing = np.zeros(len(excess), bool), excess[np.abs(excess) > 0]
    if len(differing) < FEWEST:
        return found
    offsets, counts = np.unique(differing, return_counts=True)
    for index in (-counts).argsort(kind="stable")[:_MOST_OFFSETS]:
        offset, count = offsets[index], counts[index]
        if count < FEWEST or count < 0.9 * np.count_nonzero(np.abs(excess - offset) <= 2):
            continue
        same = excess == offset
        own = np.unique(lengths[same])
        if len(own) >= FEWEST:
            believed = largest if len(own) >= _MANY_LENGTHS else max(of_several, own[-1] - own[0])
        else:
            believed = of_one if count >= 0.9 * len(differing) else 0
        if believed and vouched and offset > 0:
            believed = max(believed, own[0] - 1)  # anything that does not double a prompt
        if abs(offset) <= min(believed, largest):
            found |= same
    return found


def _agrees(osl: Side) -> bool:
    """Drift or an offset is no evidence, since two tokenizers may be as close as that."""
    doubtful = np.count_nonzero(osl.has("retokenization_drift") | osl.has("template_offset") | osl.has("unexplained"))
    return bool(doubtful < _RARE * np.count_nonzero(osl.compared))


def _by_server(agrees: Floats, differs: Mask) -> tuple[Mask, str | None]:
    """Mark the differences that one server's rules account for. A few may agree by chance, so it takes half."""
    checked = differs & ~np.isnan(agrees)
    bits = np.where(checked, agrees, 0).astype(int)
    fits = {server: (bits >> place) & 1 > 0 for place, server in enumerate(SERVERS)}
    most, tried = max(int(mask.sum()) for mask in fits.values()), int(checked.sum())
    if not most or 2 * most < tried:
        return np.zeros(len(differs), bool), None
    best = [server for server, mask in fits.items() if mask.sum() == most]
    share = f"all {tried:,}" if most == tried else f"{most:,} of the {tried:,}"
    sampled = "" if tried == differs.sum() else " that were checked"
    advice = f"{' or '.join(f'`--server {server}`' for server in best)} makes {share}{sampled} agree"
    return differs if most == tried else fits[best[0]], advice


def judge_isl(known: Facts, osl: Side) -> Side:
    """The server encodes the very text that the client did, so only what it adds can explain a difference."""
    gil.share()
    excess = known.server_isl - known.isl
    explained, advice = _by_server(known.agrees, np.abs(excess) > 0)
    offset = _offsets(np.where(explained, 0, excess), known.isl, _PROMPT_OFFSETS, _agrees(osl))
    gil.share()
    side = _side(known.isl, known.server_isl, {"server_rules": explained, "template_offset": offset})
    side.advice = advice
    return side


def judge_osl(known: Facts) -> Side:
    gil.share()
    difference, ends = known.server_osl - known.osl, known.choices * known.stopped
    excess = difference - np.minimum(np.maximum(difference, 0), ends)
    size = np.abs(excess)
    drift = np.maximum(_DRIFT_TOKENS * known.choices, _DRIFT * known.osl)
    markers = REASONING_MARKERS * known.choices
    rewriting = np.where(known.called > 0, _CALL_WRAPPER * known.choices + known.called, 0)
    causes = {
        "end_of_sequence": excess == 0,
        "hidden_reasoning": (known.hidden > 0) & (np.abs(excess - known.hidden) <= drift + markers + rewriting),
        "tool_call_rewriting": (known.called > 0) & (size <= drift + markers + rewriting),
        "reasoning_markers": (known.reasoning > 0) & (excess > 0) & (excess <= drift + markers),
    }
    gil.share()
    plain = ~(causes["hidden_reasoning"] | causes["tool_call_rewriting"] | causes["reasoning_markers"])
    causes["template_offset"] = _offsets(np.where(plain, excess, np.nan), known.osl, _REPLY_OFFSETS)
    gil.share()
    far = plain & (size <= _FAR_DRIFT * known.osl)
    rare = size[far].sum() <= _DRIFT * known.osl[size >= 0].sum()
    causes["retokenization_drift"] = (size <= drift) | (far & rare)
    return _side(known.osl, known.server_osl, causes)


def _likely_cause(isl: Side, osl: Side) -> str:
    tokenizer = "name the server's own with -t, and the server with --server"
    prompts, replies = isl.has("unexplained"), osl.has("unexplained")
    compared = np.count_nonzero(isl.compared)
    client, server = isl.client[prompts], isl.server[prompts]
    if len(server) >= FEWEST and server.min() == server.max() < client.min() < client.max():
        return f"the server cuts prompts at {server[0]:,.0f} tokens; shorten them or raise its limit"
    if not (prompts.any() or replies.any()):
        offsets = np.unique((isl.server - isl.client)[isl.has("template_offset")])
        return (
            f"the server's prompts differ by a constant ({', '.join(f'{each:+,.0f}' for each in offsets)}), as with "
            "a system prompt or a chat template of its own; name the server with --server, and give its template "
            "with --chat-template"
        )
    if np.count_nonzero(prompts | replies) <= _RARE * np.count_nonzero(isl.compared | osl.compared):
        return (
            "something in these requests alone, since the others agree, such as text that only the server's tokenizer "
            "splits so; see one with: tokenlane query RUN --id ID"
        )
    if not prompts.any():
        if compared and (osl.server > osl.client)[replies].mean() > 0.9:
            return (
                "tokens that the server generates and does not send, such as reasoning that its usage does not name, "
                "or special tokens under ignore_eos; if the tokenizer is right, --counts server includes them"
            )
        return f"{'text that the stream repeats, or ' if compared else ''}the wrong tokenizer; {tokenizer}"
    if not replies.any() and np.abs(server - client).max() <= MOST_OFFSET:
        if compared < FEWEST:
            return f"the wrong tokenizer, or a template offset, which takes {FEWEST} requests to show; {tokenizer}"
        if _agrees(osl):
            return (
                "a chat template that is not the server's, since the replies agree; "
                "give the server's with --chat-template, and check the tokenizer"
            )
    return f"the wrong tokenizer; {tokenizer}"


def mismatch(isl: Side, osl: Side, ids: Callable[[list[int]], Sequence[str]]) -> Notice | None:
    found, examples = [], ""
    for name, side in (("ISL", isl), ("OSL", osl)):
        gil.share()
        # That a prompt's difference is constant does not say what causes it.
        if (wrong := side.has("unexplained") | (side.has("template_offset") & (side is isl))).any():
            totals = f"client {side.client[wrong].sum():,.0f} tokens, server {side.server[wrong].sum():,.0f}"
            found.append(f"{name} of {wrong.sum():,} of {some(int(side.compared.sum()))} ({totals})")
            at = side.worst(wrong)
            pairs = zip(ids(at), side.client[at].tolist(), side.server[at].tolist(), strict=True)
            examples = examples or f"{name} of " + ", ".join(f"{id} ({a:,.0f} against {b:,.0f})" for id, a, b in pairs)
    if not found:
        return None
    gil.share()
    return warnings.COUNT_MISMATCH(counts=" and the ".join(found), cause=_likely_cause(isl, osl), examples=examples)


def audit(table: pa.Table) -> tuple[dict[str, Any], list[Notice]]:
    """Return the report's `audit`, and its warnings."""
    known = facts(table)
    osl = judge_osl(known)
    isl = judge_isl(known, osl)

    def ids(at: list[int]) -> list[str]:
        return [table["id"][index].as_py() for index in at]

    def summary(side: Side) -> dict[str, Any]:
        compared, excess = side.compared, side.server - side.client
        return {
            "compared": int(compared.sum()),
            "equal": int(side.has("equal").sum()),
            "client_tokens": int(side.client[compared].sum()) if compared.any() else None,
            "server_tokens": int(side.server[compared].sum()) if compared.any() else None,
            "causes": [
                {
                    "cause": cause,
                    "requests": int(fits.sum()),
                    "tokens": int(excess[fits].sum()),
                    "examples": ids(side.worst(fits)),
                    **({"advice": side.advice} if cause == "server_rules" else {}),
                }
                for cause in CAUSES
                if (fits := side.has(cause)).any()
            ],
        }

    notices = [mismatch(isl, osl, ids)]
    if isl.advice:
        notices.append(warnings.SERVER_RULES(requests=some(int(isl.has("server_rules").sum())), advice=isl.advice))
    return {"isl": summary(isl), "osl": summary(osl)}, list(filter(None, notices))
