"""A run says what it was."""

import datetime

import pytest

from tests.aggregator.runs import send_units
from tests.support import record, report, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, compare, open_run

FACTS = ("title", "meta", "date", "server", "models")


def facts(data):
    return [data[name] for name in FACTS]


def test_a_recorded_run_keeps_its_title_meta_and_date(tiny, tmp_path):
    run, today = tmp_path / "run", datetime.date.today()
    with Aggregator(tiny, run, title="Night [b]\x1b[2J", meta={"gpu": "H100", "tp": 8}) as agg:
        send_units(agg, range(9))  # on a clock of its own, which says nothing of the date
        found = agg.drain()
    expected = ["Night [b]\x1b[2J", {"gpu": "H100", "tp": "8"}, found.date.isoformat(), None, []]
    assert today <= found.date <= datetime.date.today() and facts(found.to_dict()) == expected
    tokenlane("drain", run, "--recount")
    tokenlane("report", run, "--out", tmp_path / "copy")
    assert facts(report(run)) == facts(report(tmp_path / "copy")) == expected
    for text in (str(found), str(compare(run, run))):
        assert "Night [b]\\x1b[2J" in text and "gpu=H100, tp=8" in text and str(found.date) in text
    said = report(run, "--title", "Day", "--meta", "tp=4,2", "--meta", "url=a=b")
    assert (said["title"], said["meta"]) == ("Day", {"gpu": "H100", "tp": "4,2", "url": "a=b"})
    assert facts(report(run)) == expected


def test_writers_that_differ_are_each_listed(tiny, tmp_path):
    for engine in "ba":
        with Aggregator(tiny, tmp_path, title="Engines", meta=[f"engine={engine}", "gpu=L4"]) as agg:
            send_units(agg, range(3))
    found = open_run(tmp_path).report()
    assert (found.title, found.meta) == ("Engines", {"engine": "a / b", "gpu": "L4"})


def test_a_file_is_dated_only_by_wall_clock_times(tiny, tmp_path):
    noon_ms = datetime.datetime(2025, 3, 9, 12, tzinfo=datetime.UTC).timestamp() * 1000
    lines = [record(name, noon_ms, request={"model": name, "prompt": "a"}) for name in "xyy"]
    dated = write_lines(tmp_path / "dated", lines)
    tokenlane("report", dated, "-t", tiny, "--out", tmp_path / "run", "--title", "Old", "--meta", "a=1")
    assert facts(report(tmp_path / "run")) == ["Old", {"a": "1"}, "2025-03-09", None, ["y", "x"]]
    assert report(tmp_path / "run", "--where", "model=x")["models"] == ["x"]
    assert report(write_lines(tmp_path / "plain", [record("a", 5)]), "-t", tiny)["date"] is None


@pytest.mark.parametrize("meta", ["gpu", ["=H100"]])
def test_bad_meta_is_refused_before_the_test(tiny, meta):
    with pytest.raises(SetupError, match="NAME=VALUE"):
        Aggregator(tiny, meta=meta)
