import csv
import io
import json
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from aggregator.cli import app
from tests.aggregator.runs import backlog, contents, facts, mounted, send_units
from tests.models import ROOT
from tests.processes import output, started
from tests.support import COMMAND, chat, record, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, open_run

HOSTILE = [
    "x'; drop view requests; --",
    "[bold red]markup[/] :smile:",
    "\x1b]0;title\x07\x9b2J\u202e",
    '=HYPERLINK("x")',
    "+1",
    " @sum",
    'two\r\nlines, "quoted"',
]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    with Aggregator(tiny, tmp_path_factory.mktemp("query") / "it's {a} run=*[1]") as agg:
        send_units(agg, range(30))
        for text in HOSTILE:
            agg.request(chat(), id=text, tags={text: text}, t_ns=10**12).fail(text, t_ns=10**12)
        for end in (2, 3, 1):
            agg.request(chat(), id="again", t_ns=10**13).finish(t_ns=10**13 + end)
    return agg.run_dir


def query(*arguments):
    result = CliRunner().invoke(app, ["query", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout_bytes.decode()


def lines(*arguments):
    return [json.loads(line) for line in query(*arguments, "--format", "jsonl").splitlines()]


def cells(*arguments):
    return list(csv.reader(io.StringIO(query(*arguments, "--format", "csv"), newline="")))


def test_the_formats_agree(run):
    sql = "select id, isl, tpot_ms, error from requests where id like 'r%' order by isl desc, id limit 12"
    rows = open_run(run).query(sql)
    assert len(rows) == 12 and lines(run, sql) == rows
    assert cells(run, sql) == [list(rows[0]), *([str(v or "") for v in row.values()] for row in rows)]
    shown = [line.split()[:2] for line in query(run, sql).splitlines()[2:]]
    assert shown == [[row["id"], str(row["isl"])] for row in rows]


def test_without_sql_all_rows_come_in_order_of_start(run):
    rows = lines(run)
    assert [row["id"] for row in rows] == [*(f"r{n}" for n in range(30)), *HOSTILE, *["again"] * 3]
    assert (rows[0]["tags"], rows[0]["source"], rows[0]["server_isl"]) == ({"even": "true"}, run.name, None)


def test_one_request_by_its_id(run):
    assert len(lines(run, "--id", "again")) == 3 and open_run(run).get("again").end_ns == 10**13 + 3
    assert ["isl", str(open_run(run).get("r7").isl)] in [line.split() for line in query(run, "--id", "r7").splitlines()]
    with pytest.raises(SetupError, match="no counted request has the id"):
        query(run, "--id", "' or 1=1 --")


def test_results_keep_their_columns_and_types(run):
    sql = (
        "select 1 a, 2 a, 3 a_1, sum(4) total, 1.5 half, 1e400::double as nothing, [sum(5)] many, -(2::hugeint<<99) big"
    )
    expected = {"a": 1, "a_2": 2, "a_1": 3, "total": 4, "half": 1.5, "nothing": None, "many": [5], "big": -(2**100)}
    assert lines(run, sql) == [expected]
    assert cells(run, sql) == [list(expected), ["1", "2", "3", "4", "1.5", "inf", "[5]", str(-(2**100))]]
    assert cells(run, "select id, isl from requests where false") == [["id", "isl"]]
    assert open_run(run).query("select count(*) n from requests where tags['even'] = 'true';") == [{"n": 15}]


def test_users_text_stays_text(run):
    for text in HOSTILE:
        (row,) = lines(run, "--id", text)
        assert (row["id"], row["error"], row["tags"]) == (text, text, {text: text})
    sql = 'select id as "=name\x1b", tags from requests where start_ns = 1e12 order by seq'
    for shown in (query(run, sql), query(run, "--id", HOSTILE[2]), query(run, sql, "--format", "jsonl")):
        assert shown.replace("\n", "").isprintable()
    assert HOSTILE[1] in query(run, sql)
    inert = [f"'{text}" if text.strip()[0] in "=+@" else text for text in ["=name\x1b", *HOSTILE]]
    assert [row[0] for row in cells(run, sql)] == inert


@pytest.mark.parametrize(
    "sql",
    [
        "delete from requests",
        "drop view requests",
        "select 1; drop view requests",
        "copy requests to '{folder}/out.csv'",
        "explain analyze copy requests to '{folder}/out.csv'",
        "attach '{folder}/out.db'",
        "set enable_external_access = true",
        "from read_text('{folder}/private.csv')",
        "from '{folder}/private.csv'",
        "from glob('{folder}/*')",
    ],
)
def test_a_query_changes_nothing_and_reads_no_file(run, tmp_path, sql):
    (tmp_path / "private.csv").write_text("a\n1\n")
    before = contents(run), contents(tmp_path)
    with pytest.raises(SetupError):
        open_run(run).query(sql.format(folder=tmp_path))
    assert (contents(run), contents(tmp_path)) == before


@pytest.mark.parametrize(
    ("sql", "hint"),
    [
        ("", "one SELECT"),
        ("select\nisl\nfrom\nrequests where", "syntax error"),
        ("select islx from requests", '"isl"'),
        ("select \ud800", "not found"),
        ("select if(i > 3e6, error('late'), i) from range(4000000) t(i) where i % 100 = 0", "late"),
        ("select 'infinity'::date", "cast it"),
    ],
)
def test_a_mistake_is_one_line(run, sql, hint):
    with pytest.raises(SetupError, match=hint) as caught:
        open_run(run).query(sql)
    assert "\n" not in str(caught.value)


def test_a_long_table_says_that_it_is_cut_and_a_closed_pipe_is_no_error(run):
    sql = "from requests, range(3000)"
    assert "first 1,000 rows" in tokenlane("query", run, f"select id {sql}").stderr
    with started(*COMMAND, "query", run, sql, "--format", "csv") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_query_leaves_a_backlog_alone_and_says_so(tiny, tmp_path):
    before = contents(backlog(tiny, tmp_path, range(5)))
    done = tokenlane("query", tmp_path, "--format", "jsonl", status=3)
    assert done.stdout == "" and "5 requests not counted yet" in done.stderr and contents(tmp_path) == before


def test_a_file_is_counted_first_and_its_bad_lines_are_told(tiny, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [record("a"), "bad", record("b")])
    done = tokenlane("query", path, "select id from requests order by id", "-t", tiny, "--format", "csv", status=3)
    assert done.stdout.split() == ["id", "a", "b"] and "line 2" in done.stderr
    (problem,) = open_run(path, tokenizer=tiny).query("from problems")
    assert (problem["id"], problem["status"]) == (None, "unreadable")


def test_a_run_can_be_moved_before_it_is_counted_and_read_without_its_tokenizer(tiny, tmp_path):
    tokenizer = shutil.copytree(tiny, tmp_path / "tokenizer")
    run = backlog(tokenizer, tmp_path / "before", range(30)).rename(tmp_path / "after")
    data = open_run(run).report().to_dict()
    shutil.rmtree(tokenizer)
    assert data["complete"] and open_run(run).report().to_dict() == data and len(facts(run)) == 30


def test_a_read_only_run_is_queried_and_reported_with_its_backlog(tiny, tmp_path):
    with Aggregator(tiny, tmp_path, live="off", drain_on_exit=False) as agg:
        send_units(agg, range(20))
        agg.drain()
    command = mounted('mount --bind "$0" "$0"; mount -o remount,bind,ro "$0"', tmp_path, *COMMAND)
    assert output(*command, "query", tmp_path, "select count(*) from requests", "--format", "csv").split()[1] == "20"
    backlog(tiny, tmp_path, range(20, 25))
    done = subprocess.run([*command, "report", tmp_path, "--json"], capture_output=True, text=True)
    assert done.returncode == 3 and "Read-only file system" in done.stderr
    assert json.loads(done.stdout)["requests"]["pending"] == 5


def test_the_manual_names_every_column(run):
    page = (ROOT / "docs/reference/querying.md").read_text()
    columns = [column["column_name"] for column in open_run(run).query("describe requests")]
    assert [name for name in columns if f"`{name}`" not in page] == []


def test_a_pivot_is_a_query_and_may_not_hide_a_change(tiny, tmp_path):
    lines = [record("a"), record("b"), record("c", error="x")]
    run = open_run(write_lines(tmp_path / "r.jsonl", lines), tokenizer=tiny, shards=0)
    pivot = "pivot (select status from requests) on status using count(*)"
    assert run.query(pivot + ";") == run.query(f"with it as ({pivot}) from it") == [{"failed": 1, "ok": 2}]
    for sql in (
        f"create table t as {pivot}",
        f"{pivot}; drop view requests",
        f"{pivot}); drop view requests; from (from rows",
    ):
        with pytest.raises(SetupError):
            run.query(sql)


def test_a_table_lines_up_wide_characters_and_cuts_nothing(tiny, tmp_path):
    path = write_lines(tmp_path / "r.jsonl", [record("日本", tokens=300), record("b")])
    heading, _, *rows = tokenlane("query", path, "select id, chunk_bytes from requests", "-t", tiny).stdout.splitlines()
    assert [len(row) for row in rows] == [len(heading) - 2, len(heading)] and rows[0].count("2") == 300
