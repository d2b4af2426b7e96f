"""A run keeps what counting needs and no more, and only its owner can read it."""

import json
import os
import stat
import threading
import tracemalloc

import pytest

from aggregator.store import echoes
from tests.aggregator.runs import stored
from tests.support import chat, frame
from tokenlane import Aggregator, open_run

KEY = "Zq7hunter2hunter2"
NAMES = ["token", "key", "api_token", "apiToken", "access_key", "refresh_token", "never_heard_of"]


def picture(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def test_of_an_unknown_field_only_the_name_is_kept_and_of_a_media_url_no_query(tiny, tmp_path):
    bodies = [chat(**{name: value}) for name in NAMES for value in (KEY, {"inner": [KEY]})]
    bodies += [picture(f"https://host/a.png?{name}={KEY}") for name in ("X-Amz-Signature", "sig")]
    signed = f"https://host/a.png?sig={KEY}"
    bodies += [{"prompt": [{"image": signed}]}, {"messages": [{"role": "user", "image_urls": [signed]}]}]
    with Aggregator(tiny, tmp_path, live="off", shards=0) as agg:
        agg.request(chat(top_k=41), id="plain").finish()
        for number, body in enumerate(bodies):
            agg.request(body, id=number).fail(f"no such thing as {KEY}")
    kept = b"".join(stored(tmp_path))
    assert KEY.encode() not in kept and KEY not in str(open_run(tmp_path).show(len(bodies) - 1, full=True))
    assert all(it in kept for it in (b'"never_heard_of"', b'"top_k":41', b"https://host/a.png"))
    assert {agg.get(number).isl for number in range(2 * len(NAMES))} == {agg.get("plain").isl}


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_a_new_run(tiny, tmp_path, exists):
    run, before = tmp_path / "run", os.umask(0o022)
    try:
        if exists:
            run.mkdir()
        Aggregator(tiny, run, live="off").close()
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (run, run / "writers", run / "rows")]
    assert modes == [0o755 if exists else 0o700, 0o700, 0o700]


def test_an_error_that_repeats_a_long_prompt_is_cut_short_off_the_runners_thread(tiny, tmp_path, monkeypatch):
    searched, masked = [], echoes._masked
    monkeypatch.setattr(
        echoes, "_masked", lambda text, *rest: searched.append(threading.get_ident()) or masked(text, *rest)
    )
    prompt = "word " * 400_000
    error = {"detail": [{"msg": "too long", "input": prompt}]}
    with Aggregator(tiny, tmp_path, live="off", drain_on_exit=False) as agg:
        fed = agg.request({"prompt": "a"})
        fed.feed(json.dumps(error))
        fed.finish(status=422)
        agg.request({"prompt": "a"}).finish(response=error, status=422)
        agg.request({"prompt": "a"}).fail(json.dumps(error), status=422)
    assert searched and threading.get_ident() not in searched
    assert max(map(len, stored(tmp_path))) < 4 * echoes.CAP
    found = open_run(tmp_path, shards=0).report()
    assert found.requests.failed == 3 and "too long" in found.errors[0].message


@pytest.mark.parametrize("end", ["finish", "cancel", "fail"])
def test_a_request_that_has_ended_keeps_nothing(tiny, end):
    with Aggregator(tiny, live="off", shards=0) as agg:
        request = agg.request(chat())
        getattr(request, end)(*["why"] * (end == "fail"))
        tracemalloc.start()
        for number in range(10):
            request.feed(frame(content=str(number) * 2**20))
            request.chunk(str(number) * 2**20)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 2**20


def test_a_body_that_is_cut_anywhere_loses_no_request(tiny):
    body = json.dumps(chat("Why? a@b", key=KEY, tools=[{"type": "mcp", "url": f"https://a:{KEY}@b/?c"}]))
    with Aggregator(tiny, live="off", shards=0) as agg:
        for length in range(len(body) + 1):
            agg.request(body[:length]).fail("refused")
        assert agg.drain().requests.failed == len(body) + 1
    assert KEY.encode() not in b"".join(stored(agg.run_dir))


@pytest.mark.parametrize("odd", ["\\", '"', "ä", "/'"])
def test_a_value_is_found_in_an_error_that_quotes_the_body(tiny, tmp_path, odd):
    body = chat(own=f"Zq7hunter{odd}Xk9hidden")
    with Aggregator(tiny, tmp_path, live="off", shards=0) as agg:
        for quoted in (json.dumps(body), str(body)):
            agg.request(body).finish(response={"error": {"message": f"bad: {quoted}"}}, status=401)
    kept = b"".join(stored(tmp_path))
    assert b"bad: " in kept and b"Zq7hunter" not in kept and b"Xk9hidden" not in kept
