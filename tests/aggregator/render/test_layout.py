import io

from aggregator.render import layout, report_text, terminal
from tests.aggregator.report.records import audited, closed_loop
from tests.support import MS, record


def shown(report):
    """Return the lines after the heading, which has a path."""
    return terminal.as_text(layout.render(report_text.sections(report))).partition("\n\n")[2].splitlines()


def test_a_healthy_run_is_short(run_of):
    lines = shown(run_of(closed_loop(20, 5)).report())
    assert [line[:17].rstrip().split("  ")[0] for line in lines[2:9]] == [
        *("ISL (tokens)", "OSL (tokens)", "Reusable tokens", "TTFT (ms)", "TPOT (ms)", "E2E (ms)", "Chunk gap (ms)"),
    ]
    assert len(lines) <= 20


def test_a_run_with_everything_fits_80_columns(run_of):
    lines = [
        audited(n, 12_000 + n, 30, 3 * n, 500, hidden=500, start_ms=900 * n, ttft_ms=11_000, scheduled_ns=n * MS)
        | {"tags": {"users": f"c{2 ** (n % 8)}"}}
        for n in range(40)
    ]
    run = run_of([*lines, record("bad", status=500, error="long " * 99)], definition="all")
    for options in ({}, {"slice": "10s"}):
        text = shown(run.report(by="users", slo="ttft_ms:20000", **options))
        assert max(map(len, text)) <= 80, "\n".join(text)
        assert any(line.startswith("From (s)") for line in text) == bool(options)
        assert any(line.startswith("Groups          9, taken together") for line in text)
        assert "Goodput         40 (97.5%) met ttft_ms:20000" in text


def test_users_text_stays_text(run_of):
    hostile = "[bold]\x1b]0;x\x07:smile:\u202e"
    lines = [record(hostile, error=hostile), record("b", finish_reason=hostile, tags={hostile: hostile})]
    text = str(run_of(lines).report(by=[hostile]))
    assert text.count("[bold]\\x1b]0;x\\x07:smile:\\u202e") >= 4 and not {"\x1b", "\x07", "\u202e"} & set(text)


def test_a_terminal_without_unicode_gets_ascii(run_of, monkeypatch):
    file, report = io.TextIOWrapper(io.BytesIO(), "ascii"), run_of(closed_loop(2, 10)).report()
    monkeypatch.setattr("sys.stdout", file)
    terminal.show(layout.render(report_text.sections(report)))
    file.seek(0)
    assert "Concurrency     @@@@@@@@@@ peak 2.00" in file.read()
