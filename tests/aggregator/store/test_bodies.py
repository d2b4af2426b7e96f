from types import MappingProxyType

import pytest

from tests.support import chat, record, tokenlane, write_lines
from tokenlane import Aggregator, open_run


def test_extra_body_counts_the_same_from_a_file_a_stored_run_and_a_runner(tiny, tmp_path):
    off = {"add_generation_prompt": False}
    bodies = [chat(**off), chat(extra_body=off), chat(), chat(extra_body="x")]
    path = write_lines(tmp_path / "in", [record(n, request=body) for n, body in enumerate(bodies)])
    tokenlane("report", path, "-t", tiny, "--out", tmp_path / "run")
    with Aggregator(tiny) as aggregator:
        for number, body in enumerate(bodies):
            aggregator.request(MappingProxyType(body), id=number).finish()
    for run in (open_run(path, tokenizer=tiny), open_run(tmp_path / "run"), aggregator):
        counts = [run.get(number).isl for number in range(4)]
        assert counts[0] == counts[1] < counts[2] == counts[3]


def test_a_reply_that_cannot_be_recorded_keeps_its_status(tiny):
    with Aggregator(tiny) as aggregator:
        aggregator.request(chat(), id="r").finish(status=500, response=object())
    assert aggregator.get("r").status == "failed"


def test_a_request_that_starts_during_close_is_refused(tiny):
    class Closing:
        def __str__(self):
            aggregator.close()
            return "closing"

    aggregator = Aggregator(tiny)
    with pytest.raises(RuntimeError, match="closed"):
        aggregator.request(chat(), tags={"a": Closing()})
