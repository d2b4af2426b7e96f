"""A client and a server see through the proxy what they would see without it, and RFC 9110 and 9112 hold."""

import select
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.aggregator.integrations.server import CHAT, A
from tests.aggregator.integrations.test_proxy import (
    BODY,
    EMPTY,
    GAVE_UP,
    PATH,
    POST,
    STREAM,
    asked,
    before_socket,
    certified,
    chunked,
    proxy,
    read,
    shared_proxy,
)
from tests.support import codes

WHOLE = STREAM + chunked(*CHAT, b"")
GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
END = b"\r\n\r\n"


@pytest.fixture(scope="module")
def raw(tiny, tmp_path_factory):
    with shared_proxy(tiny, tmp_path_factory.mktemp("proxy") / "run") as it:
        yield it


def named(id):
    return POST.replace(b"Host: x", b"X-Tokenlane-Id: " + id.encode())


def rest(peer):
    with peer.makefile("rb") as file:
        return file.read()


def is_quiet(peer, seconds=0.15):
    return not select.select([peer], [], [], seconds)[0]


def reset(peer):
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


def answer(server):
    """Answer the request that comes on a new connection."""
    with server:
        read(server, BODY)
        server.sendall(WHOLE)


@contextmanager
def serving(handle):
    """Yield the port of a server that gives each connection to `handle`, in a thread."""

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=handle, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def test_an_https_server_that_closes_after_each_reply_causes_no_502(tiny, tmp_path):
    context, environment = certified(tmp_path)
    got = []

    def handle(plain):
        with suppress(OSError), context.wrap_socket(plain, server_side=True) as peer:
            got.append(read(peer, BODY))
            peer.sendall(WHOLE)
            time.sleep(0.002)
            peer.unwrap()

    def ask(_):
        with it.connect() as client:
            client.sendall(POST)
            return client.recv(12, socket.MSG_WAITALL), client.recv(len(WHOLE) - 12, socket.MSG_WAITALL)

    with serving(handle) as port, proxy(f"https://127.0.0.1:{port}", tiny, tmp_path / "run", env=environment) as it:
        with ThreadPoolExecutor(4) as clients:
            starts = [start for start, _ in clients.map(ask, range(120))]
        assert starts == [b"HTTP/1.1 200"] * 120
        assert (it.stop()["requests"]["ok"], len(got)) == (120, 120)


def test_a_request_that_is_read_and_reset_fails_and_is_not_sent_again(raw):
    with asked(raw, "") as (client, server, _):
        server.sendall(WHOLE)
        read(client, WHOLE)
        client.sendall(named("reset"))
        read(server, BODY)
        reset(server)
        assert rest(client).startswith(b"HTTP/1.1 502 ")
    assert is_quiet(raw.listener, 0)
    raw.expect("reset", ("failed", 502), "status, http_status")


def test_a_connection_to_the_server_serves_one_client_and_ends_with_it(raw):
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(EMPTY)
        read(client, EMPTY)
        with asked(raw, "", GET, END):
            assert is_quiet(server)
        client.close()
        assert server.recv(1) == b""


@pytest.mark.parametrize("last_words", [b"", b"HTTP/1.1 408 Timeout\r\n\r\n"], ids=["silently", "with 408"])
def test_an_idle_connection_is_closed_when_the_server_closes_its_own(raw, last_words):
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(EMPTY.replace(END, b"\r\nKeep-Alive: timeout=5" + END))
        assert read(client, END).endswith(b"Connection: keep-alive\r\nKeep-Alive: timeout=5" + END)
        server.sendall(last_words)
        server.close()
        assert client.recv(1) == b""
        client.sendall(named(id := f"crossed{len(last_words)}"))
        assert is_quiet(raw.listener)
    raw.expect(id, ("failed", None), "status, http_status")


def test_a_request_that_has_begun_to_arrive_outlasts_the_idle_connection(raw):
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(EMPTY)
        read(client, EMPTY)
        client.sendall(named("slow")[:-5])
        server.close()
        assert is_quiet(client)
        client.sendall(POST[-5:])
        answer(raw.listener.accept()[0])
        assert read(client, WHOLE) == WHOLE


def test_a_busy_proxy_sends_nothing_on_a_connection_that_has_closed_meanwhile(raw):
    [worker] = [it for it in psutil.Process(raw.process.pid).children() if "proxy.worker" in " ".join(it.cmdline())]
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(EMPTY)
        read(client, EMPTY)
        assert is_quiet(client)
        worker.suspend()
        try:
            client.sendall(POST)
            server.close()
        finally:
            worker.resume()
        answer(raw.listener.accept()[0])
        assert read(client, WHOLE) == WHOLE


@pytest.mark.parametrize(("version", "wait_s"), [("1.0", 0), ("1.1", 0), ("1.1", 0.6)])
def test_a_client_that_half_closes_gets_its_reply(raw, version, wait_s):
    reply = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + b"".join(CHAT)
    with raw.connect() as client:
        client.sendall(named(id := f"half{version}-{wait_s}").replace(b"1.1", version.encode(), 1))
        client.shutdown(socket.SHUT_WR)
        with raw.listener.accept()[0] as server:
            read(server, BODY)
            assert not wait_s or not select.select([server], [], [], wait_s)[0]  # a FIN would stop most servers
            server.sendall(reply)
        assert rest(client) == reply
    raw.expect(id, ("ok", 3))


def test_a_client_that_half_closes_in_the_middle_gets_the_rest(raw):
    with asked(raw, "half late") as (client, server, _):
        server.sendall(start := STREAM + chunked(*CHAT[:2]))
        read(client, start)
        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
        server.sendall(end := chunked(*CHAT[2:], b""))
        assert rest(client) == end
    raw.expect("half late", ("ok", 3))


def test_a_client_that_half_closes_gets_the_502(raw):
    with asked(raw, "half failed") as (client, server, _):
        client.shutdown(socket.SHUT_WR)
        assert is_quiet(server)
        server.close()
        assert rest(client).startswith(b"HTTP/1.1 502 ")
    raw.expect("half failed", ("failed", 502), "status, http_status")


@pytest.mark.parametrize("heard", [b"", STREAM + chunked(A)], ids=["silent", "stalled"])
def test_a_timeout_ends_at_the_hang_up_whatever_the_server_sends_later(raw, heard):
    with asked(raw, id := f"timeout{len(heard)}") as (client, server, _):
        server.sendall(heard)
        read(client, heard)
        before = time.monotonic_ns()
        client.close()
        assert server.recv(1) == b""
        after = time.monotonic_ns()
        server.sendall(chunked(*CHAT, b""))
    raw.expect(id, (True, 1 if heard else 0, True), f"{GAVE_UP}, osl, end_ns between {before} and {after}")


def test_a_hang_up_is_seen_through_a_port_forwarder(raw):
    """Such a one passes a FIN on, and takes a write or two before it closes."""
    with asked(raw, "forwarded") as (client, server, _):
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b"H"
        client.close()
        assert server.recv(1) == b""
    raw.expect("forwarded", (True,), GAVE_UP)


def test_a_slow_reader_gets_all_that_came_before_a_break(raw):
    sent = b"HTTP/1.1 200 OK\r\nContent-Length: 99999999\r\n\r\n" + bytes(12 << 20)
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(sent)
        server.close()
        time.sleep(0.3)
        size = 0
        with pytest.raises(ConnectionResetError):
            while more := client.recv(1 << 20):
                size += len(more)
    assert size == len(sent)


def test_a_reader_so_slow_that_it_holds_up_the_server_is_in_the_report(tiny, tmp_path):
    sent = STREAM + chunked(b": " + b"x" * (40 << 20) + b"\n\n", *CHAT, b"")
    with before_socket(tiny, tmp_path) as it, asked(it, "") as (client, server, _):
        threading.Thread(target=server.sendall, args=(sent,), daemon=True).start()
        time.sleep(1.5)
        with client.makefile("rb") as file:
            assert file.read(len(sent)) == sent
        assert "proxy_late" in codes(it.stop())


def test_trailers_stay_trailers(raw):
    reply = STREAM + chunked(*CHAT) + b"0\r\nContent-Encoding: gzip\r\nX-Cost: 3\r\n\r\n"
    with asked(raw, "trailed") as (client, server, _):
        server.sendall(reply)
        assert read(client, b"X-Cost: 3\r\n\r\n") == reply
    raw.expect("trailed", ("ok", 3))


def test_an_old_client_gets_no_1xx_and_keeps_its_connection_to_the_server(raw):
    old = POST.replace(b"1.1\r\nHost: x", b"1.0\r\nConnection: keep-alive\r\nExpect: 100-continue")
    with asked(raw, "", old) as (client, server, got):
        assert b"Connection: keep-alive" in got
        for _ in range(2):
            server.sendall(b"HTTP/1.1 103 Hints\r\n\r\n" + EMPTY.replace(END, b"\r\nConnection: keep-alive" + END))
            assert read(client, END) == EMPTY.replace(END, b"\r\nConnection: keep-alive" + END)
            client.sendall(old)
            read(server, BODY)


def test_a_client_that_expects_100_behind_another_request_gets_it_in_its_turn(raw):
    waiting = POST.removesuffix(BODY).replace(b"Host: x", b"Expect: 100-continue")
    with asked(raw, "", GET + waiting, END) as (client, server, _):
        server.sendall(EMPTY)
        assert read(client, b"Continue" + END) == EMPTY + b"HTTP/1.1 100 Continue" + END


OK = b"HTTP/1.1 200 OK\r\n"
REPLIES = {
    "bare line feeds": (b"HTTP/1.1 200 OK\nContent-Length: 2\n\nab", OK + b"Content-Length: 2\r\n\r\nab"),
    "space before a colon": (OK + b"Content-Length : 2\r\n\r\nab", OK + b"Content-Length: 2\r\n\r\nab"),
    "folded": (OK + b"A: b\r\n  c\r\nContent-Length: 0" + END, OK + b"A: b c\r\nContent-Length: 0" + END),
    "length twice": (OK + b"Content-Length: 0\r\nContent-Length: 0" + END, EMPTY),
    "length and chunks": (
        OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked" + END + chunked(b"a", b""),
        STREAM + chunked(b"a", b""),
    ),
    "surplus": (EMPTY.replace(b": 0", b": 2") + b"ab" + EMPTY, EMPTY.replace(b": 0", b": 2") + b"ab"),
    "1xx with a hop's header": (
        b"HTTP/1.1 103 H\r\nConnection: a\r\nA: 1" + END + EMPTY,
        b"HTTP/1.1 103 H" + END + EMPTY,
    ),
}


@pytest.mark.parametrize(("sent", "passed"), REPLIES.values(), ids=REPLIES)
def test_a_reply_that_clients_can_read_is_passed_on_in_good_form(raw, sent, passed):
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(sent)
        assert read(client, passed) == passed


@pytest.mark.parametrize(
    "sent",
    [OK + b"Content-Length: 1, 2" + END, OK + b"Content-Length: -1" + END, OK + b"A" + END, b"HTTP/1.1 101 Up" + END],
)
def test_a_reply_that_nobody_can_read_is_502(raw, sent):
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(sent)
        assert rest(client).startswith(b"HTTP/1.1 502 ")


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        (b"OPTIONS * HTTP/1.1", b"OPTIONS * HTTP/1.1"),
        (b"GET http://elsewhere.invalid?a=/b HTTP/1.1", b"GET /team/?a=/b HTTP/1.1"),
        (b"GET / HTTP/1.1\r\nTE: gzip", b"GET /team/ HTTP/1.1"),
    ],
)
def test_a_request_is_passed_on_in_good_form(raw, sent, passed):
    with asked(raw, "", sent + END, END) as (_, _, got):
        assert got == passed + b"\r\nHost: " + raw.origin.removeprefix(b"http://") + END


def test_a_client_that_is_still_sending_gets_its_last_reply_whole(raw):
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: 200000\r\nConnection: close\r\n\r\n" + bytes(200_000)
    with asked(raw, "", GET.replace(b"Host: x", b"Connection: close"), END) as (client, server, _):
        server.sendall(reply)
        assert server.recv(1) == b""
        time.sleep(0.1)
        client.sendall(b"\r\n")
        assert rest(client) == reply


def test_a_body_of_over_64_mb_passes_by_default(raw):
    with raw.connect() as client:
        client.sendall(b"PUT /a HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 100000000" + END)
        assert client.recv(99) == b"HTTP/1.1 100 Continue" + END


def redirect(location, status=307):
    return b"HTTP/1.1 %d Moved\r\nLocation: %b\r\nContent-Length: 5\r\n\r\nmoved" % (status, location)


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        (b"SERVER/team/b?c=d#e", b"/b?c=d#e"),
        (b"/team/b", b"/b"),
        (b"b", b"/b"),
        (b"SERVER/team//b", b"/.//b"),
        (b"SERVER/teams", b"SERVER/teams"),
        (b"https://elsewhere.invalid/team/b", b"https://elsewhere.invalid/team/b"),
    ],
)
def test_a_location_on_the_server_leads_back_to_the_proxy(raw, sent, passed):
    with asked(raw, "", GET, END) as (client, server, _):
        server.sendall(redirect(sent.replace(b"SERVER", raw.origin)))
        assert read(client, b"moved") == redirect(passed.replace(b"SERVER", raw.origin))


def test_a_redirect_from_a_path_that_is_not_recorded_leads_to_a_request_that_is(raw):
    with asked(raw, "", POST.replace(PATH.encode(), b"/tokenize")) as (client, server, _):
        server.sendall(redirect(b"/team" + PATH.encode()))
        read(client, b"moved")
    with asked(raw, "led") as (client, server, _):
        server.sendall(WHOLE)
        read(client, WHOLE)
    raw.expect("led", ("ok", 3))


def test_a_redirect_that_is_followed_is_one_request(raw):
    with asked(raw, "followed", POST.replace(b"completions", b"completions/")) as (client, server, _):
        server.sendall(redirect(raw.origin + b"/team" + PATH.encode()))
        assert read(client, b"moved") == redirect(PATH.encode())
    with asked(raw, "followed") as (client, server, _):
        server.sendall(WHOLE)
        read(client, WHOLE)
    raw.expect("followed", ("ok", 200, 3), "status, http_status, osl")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        (b"/team/b", "did not follow"),
        (b"/team" + PATH.encode(), "answered with a redirect"),
        (b"https://elsewhere.invalid/", "out of the recording"),
    ],
)
def test_a_redirect_that_is_not_followed_or_leaves_the_recording_fails(raw, location, cause):
    with asked(raw, cause) as (client, server, _):
        server.sendall(redirect(location))
        read(client, b"moved")
    raw.expect(cause, ("failed", True), f"status, contains(error, '{cause}')")
    if cause == "out of the recording":
        assert any("give its new URL" in line for line in raw.process.stderr)
