"""The audit: why the client's count of a request differs from the server's, and a warning where nothing explains it.

The final report judges all its requests, and the live lane its latest, by the same rules.
"""

from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.formulas import REASONING_MARKERS
from aggregator.figures.words import some
from aggregator.model.codes import Code, Notice
from aggregator.model.finish_reasons import AT_LIMIT
from aggregator.store.columns import Floats, Ints, Mask, equals, is_ok, numbers, whole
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

# A model may emit tokens that encoding their text would not give. One reply may drift far, but not all of them.
_DRIFT_TOKENS = 2
_DRIFT = 0.15
_DRIFT_IN_ALL = 0.03
_CALL_WRAPPER = 32
_TOKENIZER = "name the server's own tokenizer with -t, and the server with --server"


class Cause(msgspec.Struct, frozen=True, omit_defaults=True):
    cause: str
    requests: int
    tokens: int
    examples: list[str]
    advice: str | None = None


class Agreement(msgspec.Struct, frozen=True):
    """A report's audit of ISL, or of OSL."""

    compared: int
    equal: int
    client_tokens: int | None
    server_tokens: int | None
    causes: list[Cause]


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
    stopped: Mask  # the model may have ended the reply itself
    agrees: Floats  # a bit for each of SERVERS whose rules give the server's ISL


def facts(table: pa.Table) -> Facts:
    """`table` is as `evaluate` returns it."""
    ok = is_ok(table)
    agreeing = table["isl_agrees_with"].fill_null("")
    agrees = np.zeros(len(table))
    for place, server in enumerate(SERVERS):
        agrees += pc.match_substring(agreeing, server).to_numpy() << place
    return Facts(
        np.where(ok, numbers(table, "client_isl"), np.nan),
        numbers(table, "server_isl"),
        np.where(ok, numbers(table, "client_osl"), np.nan),
        numbers(table, "server_osl"),
        numbers(table, "hidden_reasoning_tokens"),
        numbers(table, "reasoning_tokens"),
        numbers(table, "tool_call_tokens"),
        np.maximum(whole(table, "choices"), 1.0),
        ~equals(table, "finish_reason", *AT_LIMIT),
        agrees,
    )


class Verdicts:
    """Why each request's ISL differs from the server's, or why its OSL does."""

    advice: str | None = None  # which server's rules account for the differences

    def __init__(self, client: Floats, server: Floats, causes: dict[str, Mask]) -> None:
        """A request takes the first cause that fits it."""
        self.client = client
        self.server = server
        self.excess = server - client
        self.compared = left = ~np.isnan(self.excess)
        self._causes: dict[str, Mask] = {}
        for cause, fits in {"equal": client == server, **causes, "unexplained": left}.items():
            self._causes[cause] = left & fits
            left = left & ~fits

    def has(self, cause: str) -> Mask:
        return self._causes[cause]

    def worst(self, among: Mask) -> Ints:
        at = np.flatnonzero(among)
        return at[np.argsort(-np.abs(self.excess[at]), kind="stable")[:EXAMPLES]]

    def agreement(self, ids: pa.ChunkedArray) -> Agreement:
        causes = []
        for cause in CAUSES:
            if cause in self._causes and self.has(cause).any():
                fits = self.has(cause)
                advice = self.advice if cause == "server_rules" else None
                examples = ids.take(self.worst(fits)).to_pylist()
                causes.append(Cause(cause, int(fits.sum()), int(self.excess[fits].sum()), examples, advice))
        compared = int(self.compared.sum())
        client, server = (int(side[self.compared].sum()) if compared else None for side in (self.client, self.server))
        return Agreement(compared, int(self.has("equal").sum()), client, server, causes)


def _offset(excess: Floats, among: Mask) -> Mask:
    """Mark the requests that differ by exactly the same amount, if they are several and most of those `among`."""
    amounts, counts = np.unique(excess[among], return_counts=True)
    return among & np.isin(excess, amounts[counts > max(1, counts.sum() / 2)])


def _advice(agrees: Ints, differing: int) -> str:
    """Name the servers whose rules account for the most prompts."""
    fits = {server: np.count_nonzero(agrees >> place & 1) for place, server in enumerate(SERVERS)}
    most = max(fits.values())
    flags = " or ".join(f"`--server {server}`" for server, count in fits.items() if count == most)
    share = f"all {most:,}" if most == differing else f"{most:,} of the {differing:,}"
    return f"{flags} makes {share} agree"


def judge_isl(known: Facts) -> Verdicts:
    """The server encodes the very text that the client did, so only what it adds can explain a difference."""
    gil.share()
    excess = known.server_isl - known.isl
    differs = np.abs(excess) > 0
    explained = differs & (known.agrees > 0)
    causes = {"server_rules": explained, "template_offset": _offset(excess, differs & ~explained)}
    verdicts = Verdicts(known.isl, known.server_isl, causes)
    if explained.any():
        verdicts.advice = _advice(known.agrees[explained].astype(int), int(differs.sum()))
    return verdicts


def judge_osl(known: Facts) -> Verdicts:
    gil.share()
    excess = known.server_osl - known.osl
    excess -= excess.clip(0, known.choices * known.stopped)  # the end-of-sequence tokens
    size = np.abs(excess)
    drift = np.maximum(_DRIFT_TOKENS * known.choices, _DRIFT * known.osl)
    markers = REASONING_MARKERS * known.choices
    leeway = drift + markers + np.where(known.called > 0, _CALL_WRAPPER * known.choices + known.called, 0)
    causes = {
        "end_of_sequence": excess == 0,
        "hidden_reasoning": (known.hidden > 0) & (np.abs(excess - known.hidden) <= leeway),
        "tool_call_rewriting": (known.called > 0) & (size <= leeway),
        "reasoning_markers": (known.reasoning > 0) & (excess > 0) & (excess <= drift + markers),
    }
    gil.share()
    left = (size > 0) & ~np.any([*causes.values()], axis=0)
    # Such as an empty <think> block that the server strips.
    causes["template_offset"] = _offset(excess, left) & (size <= markers)
    causes["retokenization_drift"] = size <= drift
    return Verdicts(known.osl, known.server_osl, causes)


def _wrong_replies(osl: Verdicts) -> Mask:
    """Mark those that are unexplained, and those that drift if that adds up to too much."""
    size = np.abs(osl.excess)
    far = osl.has("retokenization_drift") & (size > _DRIFT_TOKENS + 1)  # beside the end of the sequence
    is_too_much: bool = size[far].sum() > _DRIFT_IN_ALL * osl.client[osl.compared].sum()
    return osl.has("unexplained") | (far & is_too_much)


def _longer(excess: float) -> str:
    return f"{some(abs(int(excess)), 'token')} {'longer' if excess > 0 else 'shorter'}"


def _seen(verdicts: Verdicts, wrong: Mask, noun: str, nouns: str, ids: pa.ChunkedArray) -> list[str]:
    """Say how these requests differ: those that do so alike, and then the others."""
    excess = verdicts.excess
    found = []

    def examples(among: Mask) -> str:
        return ", ".join(
            f"{ids[at]} ({verdicts.client[at]:,.0f} against {verdicts.server[at]:,.0f})" for at in verdicts.worst(among)
        )

    def several(among: Mask, how: str) -> None:
        share = f"{among.sum():,} of {verdicts.compared.sum():,} {nouns}"
        found.append(f"{share} are {how} on the server, such as {examples(among)}")

    alike = _offset(excess, wrong)
    if alike.any():
        several(alike, f"exactly {_longer(excess[alike][0])}")
    others = wrong & ~alike
    amounts = excess[others]
    if len(amounts) == 1:
        found.append(f"the {noun} of request {examples(others)} is {_longer(amounts[0])} on the server")
    elif len(amounts):
        several(others, f"from {_longer(amounts.min())} to {_longer(amounts.max())}")
    return found


def _likely_cause(isl: Verdicts, osl: Verdicts, prompts: Mask, replies: Mask) -> str:
    client = isl.client[prompts]
    server = isl.server[prompts]
    is_one_length = len(np.unique(server)) == 1
    were_several = len(np.unique(client)) > 1
    if is_one_length and were_several and (server < client).all():
        return f"the server cuts prompts at {server[0]:,.0f} tokens; shorten them or raise its limit"
    if isl.has("template_offset").any() and not replies.any():
        return (
            "a system prompt or a chat template of the server's own; give its template with --chat-template, "
            f"{_TOKENIZER}"
        )
    if 2 * (prompts | replies).sum() < (isl.compared | osl.compared).sum():
        return (
            "something in these requests alone, since most agree, such as text that only the server's tokenizer "
            "splits so; see one with: tokenlane show RUN ID"
        )
    if not prompts.any() and isl.compared.any():
        if (osl.excess > 0)[replies].all():
            return (
                "tokens that the server generates and does not send, such as reasoning that its usage does not name, "
                "or special tokens under ignore_eos; if the tokenizer is right, --counts server includes them"
            )
        return f"text that the stream repeats, or the wrong tokenizer; {_TOKENIZER}"
    return f"the wrong tokenizer or chat template; {_TOKENIZER}, or give its template with --chat-template"


def wrong_prompts(isl: Verdicts) -> Mask:
    """That a prompt's difference is constant does not say what causes it."""
    return isl.has("unexplained") | isl.has("template_offset")


def mismatch(isl: Verdicts, osl: Verdicts, ids: pa.ChunkedArray) -> Notice | None:
    prompts = wrong_prompts(isl)
    replies = _wrong_replies(osl)
    if not (prompts | replies).any():
        return None
    gil.share()
    seen = _seen(isl, prompts, "prompt", "prompts", ids) + _seen(osl, replies, "reply", "replies", ids)
    gil.share()
    return Code.COUNT_MISMATCH(seen="; ".join(seen), cause=_likely_cause(isl, osl, prompts, replies))


def audit(table: pa.Table) -> tuple[dict[str, Agreement], list[Notice]]:
    """Return the report's `audit`, and its warnings."""
    known = facts(table)
    isl = judge_isl(known)
    osl = judge_osl(known)
    ids = table["id"]
    notices = [mismatch(isl, osl, ids)]
    explained = int(isl.has("server_rules").sum())
    # Under a wrong tokenizer, a few prompts fit some server's rules by chance.
    if explained > isl.has("unexplained").sum():
        notices.append(Code.SERVER_RULES(requests=some(explained), advice=isl.advice))
    return {"isl": isl.agreement(ids), "osl": osl.agreement(ids)}, list(filter(None, notices))
