"""What a runner's process ordinarily does to a library inside it. Each runs in a process of its own."""

import collections
import json
import time
from pathlib import Path

import httpx
import openai
import pydantic
import pytest

from tests.aggregator.live.test_hosts import run_script
from tests.aggregator.runs import facts, stored, undisturbed
from tests.processes import output, script
from tests.support import MS, chat, frame, record, report, write_lines
from tokenlane import Aggregator, SetupError, open_run

HOARD = """
        import resource
        from contextlib import suppress
        from tests.processes import until
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

        def hoard(held):
            with suppress(OSError):
                while True:
                    held.append(os.dup(0))
"""


@pytest.mark.parametrize(("live", "keep_text"), [("thread", True), ("thread", False), ("shard", True)])
def test_running_out_of_descriptors_loses_nothing_and_the_lane_resumes(tiny, tmp_path, live, keep_text):
    source = f"""
        with Aggregator(tokenizer, run, live={live!r}, keep_text={keep_text}) as agg:
            held = []
            for start in range(0, 300, 10):
                if 100 <= start < 200:
                    hoard(held)
                    time.sleep(0.1)
                elif held:
                    held[:] = filter(os.close, held)
                send_units(agg, range(start, start + 10), unit=99)
            until(lambda: agg.snapshot()["counted"] == 300, 30)
            assert agg.snapshot()["live"] == {live!r} and agg.drain().complete
    """
    run_script(tmp_path, tiny, HOARD + source)
    assert facts(tmp_path / "run") == undisturbed(tiny, range(300))[0]


@pytest.mark.parametrize("method", ["fork", "fork, in threads", "spawn"])
def test_workers_of_a_pool_give_a_complete_run(tiny, tmp_path, method):
    source = """
        from concurrent.futures import ThreadPoolExecutor

        def start():
            global agg
            agg = Aggregator(tokenizer, run, live="off")

        def work(number):
            if "threads" in sys.argv[3]:
                return ThreadPoolExecutor(1).submit(send_units, agg, [number]).result()
            send_units(agg, [number])

        if __name__ == "__main__":
            method, agg = sys.argv[3].split(",")[0], Aggregator(tokenizer, run)
            with agg, multiprocessing.get_context(method).Pool(3, start if method == "spawn" else None) as pool:
                pool.map(work, range(400))
    """
    run_script(tmp_path, tiny, source, method)
    assert open_run(tmp_path / "run").report().complete
    assert facts(tmp_path / "run") == undisturbed(tiny, range(400))[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_is_ended_as_it_opens_its_journal_closes_it(tiny, tmp_path, method):
    source = """
        import signal
        from aggregator.store.appender import Appender

        def work():
            def publish(*arguments, publish=Appender.publish):
                publish(*arguments)
                os.kill(os.getpid(), signal.SIGTERM)

            Appender.publish = publish
            send_units(agg if sys.argv[3] == "fork" else Aggregator(tokenizer, run, live="off"), [9])
            time.sleep(60)

        if __name__ == "__main__":
            with Aggregator(tokenizer, run) as agg:
                send_units(agg, range(5))
                (child := multiprocessing.get_context(sys.argv[3]).Process(target=work)).start()
                child.join()
                assert child.exitcode == -signal.SIGTERM
    """
    run_script(tmp_path, tiny, source, method)
    assert open_run(tmp_path / "run").report().complete


def test_a_worker_that_runs_no_handler_still_ends_with_a_whole_journal(tiny, tmp_path):
    source = """
        import hashlib

        def work(_):
            send_units(agg, range(5))
            ready.set()
            hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**31 - 1)  # many minutes in one call

        agg, ready = Aggregator(tokenizer, run), multiprocessing.Event()
        with agg, multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map_async(work, [0])
            ready.wait()
            time.sleep(0.1)
    """
    run_script(tmp_path, tiny, source)
    assert open_run(tmp_path / "run").report().complete and len(facts(tmp_path / "run")) == 5


def test_workers_that_inherit_a_handler_which_exits_lose_nothing(tiny, tmp_path):
    source = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

        def work(number):
            send_units(agg, [number])
            # A signal in the middle of the code that runs at exit, and before the journal's part of it.
            multiprocessing.util.Finalize(None, os.kill, (os.getpid(), signal.SIGTERM), exitpriority=1)

        with Aggregator(tokenizer, run) as agg:
            (child := multiprocessing.get_context("fork").Process(target=work, args=[0])).start()
            child.join()
    """
    run_script(tmp_path, tiny, source)
    assert open_run(tmp_path / "run").report().complete and len(facts(tmp_path / "run")) == 1


def test_a_handler_may_close_or_interrupt_at_any_moment(tiny, tmp_path):
    source = """
        import faulthandler, random, signal
        from contextlib import suppress
        from tokenlane import open_run
        faulthandler.dump_traceback_later(90, exit=True)
        rng = random.Random(0)
        for round in range(24):
            agg = Aggregator(tokenizer, f"{run}{round}", live=rng.choice(["thread", "off"]))
            signal.signal(signal.SIGALRM, signal.default_int_handler if round % 2 else lambda *_: agg.close())
            send_units(agg, range(60), unit=6)
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.06))
                agg.drain()
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert agg.drain().requests.total == agg.snapshot()["counted"] == 60
            agg.close()
            assert open_run(agg.run_dir).report().complete
    """
    run_script(tmp_path, tiny, source)


@pytest.mark.parametrize("live", ["thread", "off"])
def test_a_run_directory_that_has_gone_raises_nothing(tiny, tmp_path, live):
    source = """
        import shutil
        logging.basicConfig(stream=sys.stdout)
        with Aggregator(tokenizer, run, live=sys.argv[3]) as agg:
            send_units(agg, range(20))
            while os.path.exists(run):
                shutil.rmtree(run, ignore_errors=True)
            send_units(agg, range(20, 30))
        report = agg.drain()
        assert not report.complete and report.requests.lost + report.requests.dropped == 30, report.requests
    """
    assert "the journal cannot be closed" in run_script(tmp_path, tiny, source, live)


def test_under_gevent_a_slow_disk_stalls_no_greenlet(tiny, tmp_path):
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, threading
        from tokenlane import Aggregator
        from tests.aggregator.runs import send

        runner, touched = monkey.get_original("_thread", "get_native_id")(), []
        def audit(event, arguments):
            if event in ("open", "os.listdir") and sys.argv[2] in str(arguments[0]):
                touched.append(threading.get_native_id())
        write = os.pwrite
        os.pwrite = lambda *given: touched.append(threading.get_native_id()) or write(*given)

        with Aggregator(*sys.argv[1:]) as agg:
            touched.clear()
            sys.addaudithook(audit)
            gevent.joinall([gevent.spawn_later(n / 100, send, agg, n) for n in range(50)])
            assert agg.get("r3").status == "ok" and agg.drain().requests.total == 50
        assert touched and runner not in touched
    """
    output(*script(tmp_path, source), tiny, tmp_path / "run")


def test_get_returns_the_retry_and_reads_only_what_is_new(tiny, tmp_path, monkeypatch):
    with Aggregator(tiny, tmp_path, live="off") as agg:
        for number in range(70):
            agg.request(chat(), id="a").fail(f"attempt {number}")
            assert agg.get("a").error == f"attempt {number}"
        agg.request(chat(), id="a").finish()
        assert agg.get("a").status == "ok"
        with monkeypatch.context() as patch:
            patch.setattr("os.listdir", None)
            assert agg.get("a").status == "ok"


def test_ordinary_arguments_cost_nothing(tiny):
    keywords = {"timeout": httpx.Timeout(5), "tools": openai.NOT_GIVEN, "stop": openai.omit, "callback": print}
    nested = {"messages": [{"role": "user", "content": "Hi", "name": openai.NOT_GIVEN}]}
    with Aggregator(tiny, live="off") as agg:
        agg.request(chat(), id="plain").finish()
        agg.request(chat(**keywords), id="keywords", tags={"a": Path("x"), "b": [Path("y"), object]}).finish()
        agg.request(nested, id="nested").fail(TimeoutError(), status=-1)
    plain, given, failed = map(agg.get, ("plain", "keywords", "nested"))
    assert plain.isl == given.isl == failed.isl and given.tags == {"a": "x", "b": '["y","<class \'object\'>"]'}
    assert (failed.status, failed.http_status) == ("failed", None) and agg.drain().complete


def test_nonsense_arguments_raise_nothing_and_are_named(tiny):
    with Aggregator(tiny, live="off") as agg:
        agg.request(chat(), id="tags", tags=7).finish()
        agg.request(chat(), id="time", t_ns="now", scheduled_ns=float("nan")).finish(t_ns=1e30)
        with agg.request(chat(), id="feed") as request:
            request.feed(7)
    assert [id in agg.get(id).problem for id in ("tags", "time", "feed")] == [True] * 3


@pytest.mark.parametrize("wrong", ["chunks", "last chunk", "chunks and end", "scheduled"])
def test_times_from_another_clock_are_flagged_and_in_no_statistic(tiny, wrong):
    with Aggregator(tiny, live="off") as agg:
        for id, other in (("good", 0), ("bad", time.time_ns())):
            request = agg.request(chat(), id=id, t_ns=0, scheduled_ns=other * (wrong == "scheduled"))
            request.chunk(" a", t_ns=5 * MS + other * wrong.startswith("chunks"))
            request.chunk(" a", t_ns=6 * MS + other * ("chunk" in wrong))
            request.finish(t_ns=7 * MS + other * ("end" in wrong))
    result = agg.drain()
    assert not result.complete and "one clock" in agg.get("bad").problem and agg.get("bad").osl == 2
    metrics = result.metrics
    assert (metrics.ttft_ms.max, metrics.tpot_ms.max, metrics.e2e_ms.max, metrics.send_delay_ms.min) == (5, 1, 7, 0)


KEY = "hunter2hunter2"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"api_key": {}, "headers": {}}}}}
MCP = {"type": "mcp", "server_url": f"https://h/mcp?token={KEY}", "headers": {"X-Key": KEY}, "authorization": KEY}
ERRORS = [
    f"cannot reach https://me:{KEY}@host/v1",
    f"404 for url 'https://host/v1:generate?alt=sse&key={KEY}'",
    f"Illegal header value b'Bearer {KEY}\\n'",
    f"Incorrect API key provided: sk-{KEY}",
    f"create(api_key='{KEY}') failed",
    f"password='p@ss!{KEY}' and Authorization: Api-Key {KEY}",
    f"sent [(b'x-api-key', b'{KEY}'), ('Authorization', 'Basic {KEY}')]",
    f"GET /v1?stream&key={KEY} of https://me:a/b{KEY}@host, or me:{KEY}@host/v1",
    f"Invalid key: {KEY}",
    "x" * 370 + f" https://me:{KEY}@host/v1",
]


def test_no_credential_reaches_the_run_or_the_page_and_no_count_changes(tiny, tmp_path):
    text = "Say api_key=abcdef123 and https://a:b@c/?key=d"
    body = chat(text, tools=[TOOL], chat_template="{{ messages[0].content }}{{ tools | tojson }}")
    extra = {"api_key": KEY, "extra_body": {"mcp_servers": [{"authorization_token": KEY}]}, "base": f"http://a:{KEY}@h"}
    echo = f"data: {json.dumps({'type': 'response.created', 'response': {'tools': [MCP]}})}\n\n".encode()
    with Aggregator(tiny, tmp_path / "run") as agg:
        for id, given in (("clean", body), ("dict", body | extra), ("bytes", json.dumps(body | extra).encode())):
            with agg.request(given, id=id, tags={"url": f"https://me:{KEY}@host", "api_key": KEY}) as request:
                request.feed(frame("stop", content=text))
        with agg.request({"input": "Hi", "tools": [MCP]}) as request:
            for at in range(0, len(echo), 7):
                request.feed(echo[at : at + 7])
        agg.request(json.dumps(extra)[:-3].encode()).finish()
        for message in ERRORS:
            agg.request(body).fail(OSError(message))
            agg.request(body).finish(response={"error": {"message": message}}, status=401)
            with agg.request(body) as request:
                request.feed(frame(content=" a") + f"data: {json.dumps({'error': message})}\n\n".encode())
            with agg.request(body) as request:
                request.feed(f"data: {json.dumps({'type': 'error', 'message': message})}\n\n".encode())
                for _ in range(3):
                    request.feed(b": ping\n\n")
            with agg.request(body) as request:
                request.feed(json.dumps({"error": {"message": message}}, indent=2).encode())
        tags = {"config": {"api_key": KEY}, "path": f"/v1?key={KEY}", "API Key": KEY, "llm.apiKey": KEY}
        agg.request({"tools": [{"mcpServers": [{"headers": {"X": KEY}}]}], "clientSecret": KEY}, tags=tags).finish()
    agg.drain().write_html(tmp_path / "page.html")
    assert not [data for data in stored(tmp_path) if KEY[:7].encode() in data]
    assert any(text.encode() in data for data in stored(tmp_path))
    assert len({(row.isl, row.osl) for row in map(agg.get, ("clean", "dict", "bytes"))}) == 1


def test_what_only_looks_like_a_credential_or_an_error_keeps_its_count(tiny):
    said = "On 2023-06-01, with charset=utf-8, set password: changeme_now at https://host/docs?page=install"
    headers = {"anthropic-version": "2023-06-01", "Content-Type": "text/plain; charset=utf-8", "X-Key": "1766747859"}

    def reply(name):
        blocks = [{"type": "text", "text": said}, {"type": "tool_use", "id": "t", "name": "f", "input": {name: "x"}}]
        return {"type": "message", "content": blocks, "stop_reason": "tool_use", "created": 1766747859}

    with Aggregator(tiny) as agg:
        agg.request(chat() | {"extra_headers": headers}, id="a").finish(response=reply("error"))
    (answer, _) = open_run(agg.run_dir).show("a").to_dict()["reply"]
    assert answer["text"] == said and agg.get("a").problem is None


def test_the_keywords_of_parse_are_counted(tiny):
    class Shape(pydantic.BaseModel):
        size: int

    body = {"messages": collections.deque(chat()["messages"]), "response_format": Shape}
    with Aggregator(tiny) as agg:
        agg.request(body, id="parse").finish(usage=openai.NOT_GIVEN)
        agg.request(chat(), id="plain").finish()
    assert agg.get("parse").isl == agg.get("plain").isl > 0


def test_no_credential_of_an_imported_file_reaches_the_run(tiny, tmp_path):
    lines = write_lines(tmp_path / "in.jsonl", [record("a", request=chat(api_key=KEY), error=ERRORS[0])])
    assert KEY not in json.dumps(report(lines, "-t", tiny))
    report(lines, "-t", tiny, "--out", tmp_path / "run")
    assert not any(KEY.encode() in data for data in stored(tmp_path / "run"))


def test_tags_that_sql_would_confuse_select_rightly_or_are_refused(tiny, tmp_path):
    tags = [{"phase": "a", "Phase": "b", "source": "x", "Status": "up"}, {"phase": "b", "Phase": "a", "source": "y"}]
    lines = [record(str(n), tokens=n + 1, tags=each) for n, each in enumerate(tags)]
    run = open_run(write_lines(tmp_path / "r.jsonl", lines), tokenizer=tiny)
    right = {"phase=a": 1, "Phase=a": 2, "Phase in ('a')": 2, "tags.source=y": 2, "tags['source'] = 'x'": 1}
    assert {where: run.report(where=[where]).metrics.osl.total for where in right} == right
    assert [group.tags for group in run.report(by=["tags.source"]).groups] == [{"tags.source": it} for it in "xy"]
    for where in ("source=x", "source in ('x')", "phase = 'a' and Phase = 'b'", "Status in ('up')", "Status=up"):
        with pytest.raises(SetupError, match=r"ambiguous|both a tag"):
            run.report(where=[where])
    with pytest.raises(SetupError, match="both a tag"):
        run.report(by=["source"])
