"""Times that a runner or a file gives as floats."""

import json

import numpy as np
import pytest

from tests.support import MS, chat, record, write_lines
from tokenlane import Aggregator, open_run


@pytest.mark.parametrize("origin", [123456.5, 1.7e18, np.float64(1.7e18)])
def test_the_recorder(tiny, origin):
    with Aggregator(tiny, live="off", shards=0) as agg:
        request = agg.request(chat(), "a", scheduled_ns=origin, t_ns=origin)
        request.chunk(" a", t_ns=origin + 100 * MS)
        request.chunk(" a", t_ns=origin + 110 * MS)
        request.finish(t_ns=origin + 120 * MS)
        row = agg.get("a")
    assert (row.start_ns, row.scheduled_ns) == (int(origin), int(origin))
    assert (row.ttft_ms, row.tpot_ms, row.e2e_ms) == pytest.approx((100, 10, 120), abs=1e-3)


@pytest.mark.parametrize("as_lines", [True, False])
@pytest.mark.parametrize(("origin", "written"), [(123456.5, float), (1.7e18, float), (17 * 10**17 + 1, str)])
def test_a_file(tiny, tmp_path, origin, written, as_lines):
    line = record("a", scheduled_ns=0)
    for fields in (line, *line["chunks"]):
        fields |= {name: written(origin + time) for name, time in fields.items() if name.endswith("_ns")}
    (path := tmp_path / "in").write_text(json.dumps(line) if as_lines else json.dumps([line], indent=1))
    row = open_run(path, tokenizer=tiny, shards=0).get("a")
    assert (row.start_ns, row.scheduled_ns) == (int(origin), int(origin))
    assert (row.ttft_ms, row.tpot_ms, row.e2e_ms) == pytest.approx((100, 10, 140), abs=1e-3)


def test_a_float_that_is_no_time_costs_only_its_line(tiny, tmp_path):
    lines = [record("a"), *(record("b", end_ns=time) for time in (1e30, float("nan"), float("inf")))]
    report = open_run(write_lines(tmp_path / "in", lines), tokenizer=tiny, shards=0).report()
    assert (report.requests.ok, report.requests.unreadable) == (1, 3)
