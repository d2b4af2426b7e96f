"""The proxy as a process, between raw sockets or httpx and a server on loopback."""

import gzip
import json
import os
import re
import resource
import signal
import socket
import ssl
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
import trustme
import zstandard

from tests.aggregator.integrations.server import CHAT, A
from tests.aggregator.runs import stored
from tests.processes import running, started, until
from tests.support import COMMAND, chat, codes, tokenlane
from tokenlane import open_run

PATH = "/v1/chat/completions"
BODY = json.dumps(chat(stream=True)).encode()
POST = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (PATH.encode(), len(BODY), BODY)
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
EMPTY = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
# Whether a request that was given up on is failed or unfinished depends on the other requests of its run.
GAVE_UP = "status = 'unfinished' or error_code = 'client_gave_up'"


def chunked(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


def read(peer, ending):
    data = b""
    while not data.endswith(ending):
        data += (more := peer.recv(65536))
        assert more, data
    return data


@contextmanager
def proxy(upstream, tiny, run, *flags, **keywords):
    command = [*COMMAND, "proxy", upstream, "--listen", 0, "--out", run, "-t", tiny, "--json", *flags]
    with started(*command, **keywords) as process:
        line = process.stderr.readline()
        port = int(re.fullmatch(r"listening on http://127\.0\.0\.1:(\d+) for .*\n", line)[1])

        def stop(number=signal.SIGTERM, status=0):
            process.send_signal(number)
            out, it.errors = process.communicate(timeout=60)
            assert process.returncode in ((0, 3) if status is None else (status,)), it.errors
            assert "Traceback" not in it.errors, it.errors
            return json.loads(out)

        it = SimpleNamespace(url=f"http://127.0.0.1:{port}", process=process, stop=stop, run=run)
        it.connect = lambda: socket.create_connection(("127.0.0.1", port), 10)
        yield it


@contextmanager
def before_socket(tiny, run, *flags):
    """Yield a proxy, before a socket on which a test plays the server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with proxy(f"{origin}/team/", tiny, run, *flags) as it:
            it.listener, it.origin = listener, origin.encode()
            yield it


@contextmanager
def shared_proxy(tiny, run, *flags):
    """One proxy for many tests. A row takes a while to be counted, so what they `expect` is checked at the end."""
    expected = []
    with before_socket(tiny, run, *flags) as it:
        it.expect = lambda id, values, columns="status, osl": expected.append((id, columns, values))
        yield it
        it.stop(status=None)  # the tests that were chosen decide whether the report is complete
    opened = open_run(run)
    for id, columns, values in expected:
        rows = opened.query(f"select {columns} from requests where id = '{id}'")
        assert [tuple(row.values()) for row in rows] == [values], f"the row of {id!r}"


@pytest.fixture(scope="module")
def raw(tiny, tmp_path_factory):
    with shared_proxy(tiny, tmp_path_factory.mktemp("proxy") / "run", "--max-body", 1) as it:
        yield it


def certified(folder):
    """Return a server's TLS context, and an environment in which the proxy trusts only that."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return context, os.environ | {"SSL_CERT_FILE": str(folder / "ca.pem")}


@contextmanager
def asked(raw, id, request=POST, ending=BODY):
    """Yield the client's socket, the server's, and what the server got."""
    with raw.connect() as client:
        client.sendall(request.replace(b"\r\n", b"\r\nX-Tokenlane-Id: %b\r\n" % id.encode(), 1))
        with raw.listener.accept()[0] as server:
            server.settimeout(10)
            yield client, server, read(server, ending)


def test_bytes_status_and_headers_pass_unchanged_and_at_once(raw):
    headers = b"Authorization: Bearer sk-hunter2\r\nX-Tokenlane-Tags: a=1, b=x%2Cy\r\nConnection: x-hop\r\nX-Hop: 1\r\n"
    request = POST.replace(b"Host: x\r\n", b"Host: elsewhere.invalid\r\n" + headers)
    with asked(raw, "plain", request.replace(b"POST /", b"POST http://elsewhere.invalid/")) as (client, server, got):
        assert got == (
            b"POST /team%b HTTP/1.1\r\nHost: 127.0.0.1:%d\r\nAuthorization: Bearer sk-hunter2\r\nContent-Length: %d"
            b"\r\n\r\n%b" % (PATH.encode(), server.getsockname()[1], len(BODY), BODY)
        )
        head = b"HTTP/1.1 200 Fine\r\nSet-Cookie: a=1\r\nset-cookie: b=2\r\nTransfer-Encoding: chunked\r\n\r\n"
        whole = chunked(*CHAT, b"")
        for piece in [head, *(whole[at : at + 50] for at in range(0, len(whole), 50))]:  # cut inside lines
            server.sendall(piece)
            assert read(client, piece) == piece
        client.sendall(b"GET /v1/models?x=%20 HTTP/1.1\r\nHost: x\r\n\r\n")  # it gets no cookie
        assert re.fullmatch(rb"GET /team/v1/models\?x=%20 HTTP/1.1\r\nHost: \S+\r\n\r\n", read(server, b"\r\n\r\n"))
        server.sendall(EMPTY)
        assert read(client, b"\r\n\r\n") == EMPTY
    raw.expect("plain", ("ok", 9, 3, {"a": "1", "b": "x,y"}), "status, isl, osl, tags")
    until(lambda: open_run(raw.run).query("select id from requests where id = 'plain'"))
    assert not any(b"sk-hunter2" in data for data in stored(raw.run))


@pytest.mark.parametrize("heard", [b"", STREAM + chunked(A)], ids=["early", "midway"])
def test_a_client_that_hangs_up_cancels_upstream(raw, heard):
    with asked(raw, id := f"gone{len(heard)}") as (client, server, _):
        server.sendall(heard)
        read(client, heard)
        client.close()
        assert server.recv(1) == b""
    raw.expect(id, (True, 1 if heard else 0), f"{GAVE_UP}, osl")


def test_an_upstream_that_breaks_after_its_200_resets_the_client(raw):
    with asked(raw, "broken") as (client, server, _):
        server.sendall(STREAM + chunked(A))
        read(client, chunked(A))
        server.close()
        with pytest.raises(ConnectionResetError):
            client.recv(1)
    raw.expect("broken", ("failed", 200), "status, http_status")


@pytest.mark.parametrize("reply", [b"", b"SSH-2.0\r\n\r\n"])
def test_no_reply_is_502_and_is_not_sent_again(raw, reply):
    with asked(raw, "first") as (client, server, _):
        server.sendall(EMPTY)
        read(client, EMPTY)
        client.sendall(POST.replace(b"Host: x", b"X-Tokenlane-Id: none%d" % len(reply)))
        read(server, BODY)
        server.sendall(reply)
        server.close()
        assert read(client, b"}}").startswith(b"HTTP/1.1 502 ")
    raw.expect(f"none{len(reply)}", ("failed", 502), "status, http_status")


def test_a_key_that_the_server_repeats_is_not_stored(raw):
    with asked(raw, "echo\r\nAuthorization: Bearer hunter2hunter2") as (client, server, _):
        server.sendall(b"HTTP/1.1 401 No\r\nConnection: close\r\nContent-Length: 22\r\n\r\nwho is hunter2hunter2?")
        read(client, b"hunter2?")
    raw.expect("echo", ("failed", "HTTP 401: who is **************?"), "status, error")


@pytest.mark.parametrize(
    ("name", "pack", "osl"), [("gzip", gzip.compress, 3), ("zstd", zstandard.compress, 3), ("new", bytes.hex, None)]
)
def test_compressed_bytes_pass_as_they_are_and_are_recorded_inflated(raw, name, pack, osl):
    packed = packed.encode() if isinstance(packed := pack(b"".join(CHAT)), str) else packed
    reply = b"HTTP/1.1 200 OK\r\nContent-Encoding: %b\r\nContent-Length: %d\r\n\r\n" % (name.encode(), len(packed))
    with asked(raw, name) as (client, server, _):
        server.sendall(reply + packed)
        assert read(client, packed) == reply + packed
    raw.expect(name, ("ok", osl))


def test_a_redirect_is_passed_on_and_not_followed(raw):
    reply = b"HTTP/1.1 307 Moved\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n"
    with asked(raw, "moved") as (client, server, _):
        server.sendall(reply)
        assert read(client, b"\r\n\r\n") == reply
    raw.expect("moved", ("failed", 307), "status, http_status")


def test_an_old_client_gets_a_reply_that_ends_with_its_connection(raw):
    with asked(raw, "old", POST.replace(b"HTTP/1.1", b"HTTP/1.0")) as (client, server, got):
        assert b"HTTP/1.0" in got
        server.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(CHAT))
        server.close()
        assert client.makefile("rb").read() == b"HTTP/1.0 200 OK\r\nConnection: close\r\n\r\n" + b"".join(CHAT)
    raw.expect("old", ("ok", 3))


@pytest.mark.parametrize(
    "request_bytes",
    [
        POST.replace(b"Host: x", b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA"),
        POST.partition(b"Content")[0] + b"Transfer-Encoding: chunked\r\n\r\n" + chunked(BODY[:9], BODY[9:], b""),
    ],
    ids=["offering HTTP/2", "chunked"],
)
def test_a_body_arrives_whole_however_it_was_sent(raw, request_bytes):
    with asked(raw, "sent", request_bytes) as (_, _, got):
        assert got.split(b"\r\n")[2:] == [b"Content-Length: %d" % len(BODY), b"", BODY]


def test_head_and_pipelined_requests_are_answered_in_order(raw):
    with asked(raw, "", b"HEAD /a HTTP/1.1\r\n\r\nGET /b HTTP/1.1\r\n\r\n", b"\r\n\r\n") as (client, server, got):
        assert got.startswith(b"HEAD /team/a ")
        server.sendall(head := EMPTY.replace(b": 0", b": 9"))
        assert read(server, b"\r\n\r\n").startswith(b"GET /team/b ")
        server.sendall(b"HTTP/1.1 103 Hints\r\n\r\n" + EMPTY)
        assert read(client, EMPTY) == head + b"HTTP/1.1 103 Hints\r\n\r\n" + EMPTY


def test_a_client_that_expects_100_gets_it(raw):
    with raw.connect() as client:
        client.sendall(POST.removesuffix(BODY).replace(b"Host: x", b"Expect: 100-continue"))
        assert read(client, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"CONNECT elsewhere.invalid:443 HTTP/1.1\r\n\r\n", 400),
        (POST.replace(b"Host: x", b"X-Tokenlane-Tags: steady"), 400),
        (b"GET / HTTP/2.0\r\n\r\n", 505),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n" + chunked(b"a", b""), 501),
        (b"GET / HTTP/1.1\r\nX: " + b"a" * 2_000_000, 431),
    ],
    ids=["not HTTP", "a tunnel", "bad tags", "another version", "another coding", "endless headers"],
)
def test_a_bad_request_is_refused_with_the_cause(raw, request_bytes, status):
    with raw.connect() as client:
        client.sendall(request_bytes)
        assert json.loads(client.makefile("rb").read().partition(b"\r\n\r\n")[2])["error"]["code"] == status


@pytest.mark.parametrize("content", [b" " * 3_000_000, iter([b" " * 3_000_000])], ids=["declared", "chunked"])
def test_a_body_over_the_limit_gets_413(raw, content):
    id = type(content).__name__
    response = httpx.post(raw.url + PATH, content=content, headers={"X-Tokenlane-Id": id}, trust_env=False)
    assert response.status_code == 413 and "--max-body" in response.text
    raw.expect(id, ("failed", 413), "status, http_status")


def test_workers_share_a_run_and_a_signal_reports_on_it(server, tiny, tmp_path):
    with proxy(server.url, tiny, tmp_path, "--workers", 2, "--tag", "pool=a") as it:
        with httpx.Client(trust_env=False, headers={"Connection": "close"}) as client:
            for _ in range(30):
                assert client.post(it.url + PATH, content=BODY).content == b"".join(CHAT)
        with httpx.stream("POST", it.url + PATH, json=chat(model="stall", stream=True), trust_env=False):
            data = it.stop(signal.SIGINT)
    assert (data["requests"]["ok"], data["requests"]["unfinished"], data["metrics"]["osl"]["total"]) == (30, 1, 90)
    [found] = open_run(tmp_path).query("select count(distinct writer) n, min(tags['pool']) pool from requests")
    assert found["n"] > 1 and found["pool"] == "a"


def test_https_is_verified_and_an_upstream_that_is_down_gives_502(server, tiny, tmp_path):
    def statuses():
        with httpx.Client(trust_env=False) as client:
            return [client.post(it.url + PATH, content=BODY).status_code for _ in range(2)]

    context, _ = certified(tmp_path)
    trusted, environment = certified(tmp_path)
    accept = server.get_request
    server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
    with proxy(server.url.replace("http", "https"), tiny, tmp_path / "run", env=environment) as it:
        assert statuses() == [502] * 2
        context = trusted
        assert statuses() == [200] * 2
        server.shutdown()
        server.socket.close()
        assert statuses() == [502] * 2
        report = it.stop()
    assert report["requests"]["ok"] == 2 and all("cannot connect" in error["message"] for error in report["errors"])


def test_a_late_loop_is_told_at_once_and_in_the_report(server, tiny, tmp_path):
    with proxy(server.url, tiny, tmp_path) as it:
        [worker], pauses = psutil.Process(it.process.pid).children(), iter([0.3])

        def stall():
            for pause in pauses:
                worker.suspend()
                threading.Timer(pause, worker.resume).start()

        server.sent = stall
        httpx.post(it.url + PATH, content=BODY, trust_env=False)
        assert "proxy_late" in codes(it.stop()) and "running late" in it.errors


def test_a_worker_raises_its_descriptor_limit_and_leaves_a_whole_run_if_the_proxy_is_killed(server, tiny, tmp_path):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))

    with proxy(server.url, tiny, tmp_path, preexec_fn=lower) as it:
        [worker] = psutil.Process(it.process.pid).children()
        assert worker.rlimit(resource.RLIMIT_NOFILE) == (1000, 1000)
        httpx.post(it.url + PATH, content=BODY, trust_env=False)
    until(lambda: not running(worker), 20)
    report = open_run(tmp_path).report()
    assert report.complete and report.requests.ok == 1


@pytest.mark.parametrize(
    ("upstream", "cause"), [("127.0.0.1:1", "write it like"), ("http://me:hunter2@127.0.0.1:1", "no password")]
)
def test_a_bad_upstream_is_refused_and_not_quoted(tiny, upstream, cause):
    said = tokenlane("proxy", upstream, "-t", tiny, status=2).stderr
    assert cause in said and "hunter2" not in said


def test_a_port_in_use_is_refused(raw, tiny):
    flags = "-t", tiny, "--workers", 2, "--listen", raw.url.removeprefix("http://")
    assert "cannot listen" in tokenlane("proxy", "http://127.0.0.1:1", *flags, status=2).stderr
