"""Messages for someone who was sent a page, and has no terminal to type a flag in."""

import re

from aggregator.figures.metrics import METRICS, SHARES, THROUGHPUTS
from aggregator.model.codes import Code

_TYPED = re.compile(r"(?<![\w-])--[a-z]|(?<!\S)-t\b|tokenlane [a-z]")
_CLAUSE = re.compile(r"(?=[;.] )")
_KEY = re.compile(r"\b(?:(?:capacity|peak|goodput|steady_state|throughput)\.)?[a-z0-9]+_\w+(?:\.[a-z]\w*)?(?![=\w])")
_NAMES = {name: it.heading for name, it in METRICS.items()} | {
    name: it.label for name, it in (THROUGHPUTS | SHARES).items()
}
_NAMES |= {
    "error_rate": "Error rate",
    "output_tokens_per_s_per_gpu": "Output tokens/s per GPU",
    "capacity": "at the capacity,",
    "peak": "at the peak,",
    "steady_state": "in the steady state,",
}
# In place of the clauses that name a flag or a command.
_ADVICE: dict[str, str] = {
    Code.BACKLOG: "Finish counting, and make this page again",
    Code.WRITER_OPEN: "Make this page again once it has ended",
    Code.COUNT_MISMATCH: "Check that the tokenizer and the chat template are the server's",
    Code.SERVER_RULES: "Count the prompts again by that server's rules",
    Code.FEW_REQUESTS: "Run a longer test, or trust only the median",
    Code.NO_FINISH_REASON: "Report again without them, to see if they matter",
    Code.UNKNOWN_FINISH_REASON: "Report again without them, to see if they matter",
    Code.SEVERAL_LOAD_LEVELS: "Read each level's own figures",
    Code.SEPARATE_RUNS: "Read each test's own figures",
    Code.SLICES_WIDENED: "For finer ones, report on a part of the run",
    Code.NOT_RECOUNTED: "Report again with the model's tokenizer",
    Code.PROXY_LATE: "Give the proxy more processes, or CPUs of its own",
    Code.TOKENIZERS_DIFFER: "Count both again with one tokenizer",
    Code.FAILURES_DIFFER: "Latencies leave them out, so compare how many requests meet a latency limit too",
    Code.GROUPS_DIFFER: "Test both sides at the same levels",
    Code.DRIFT: "Leave out its start, or compare its stages one by one",
}


def _name(key: re.Match[str]) -> str:
    parts = key[0].split(".")
    return " ".join(_NAMES.get(part, part) for part in parts) if _NAMES.keys() & parts else key[0]


def in_words(message: str, code: str = "") -> str:
    """Keep what was seen, drop each later clause that says what to type, and give figures their labels."""
    first, *later = _CLAUSE.split(message)
    kept = [clause for clause in later if not _TYPED.search(clause)]
    advice = f". {_ADVICE[code]}" if code in _ADVICE and _TYPED.search(message) else ""
    return _KEY.sub(_name, re.sub(r"(?<= )--(?=[a-z])", "", first) + "".join(kept) + advice)
