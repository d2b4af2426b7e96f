"""`reusable_tokens`, against a slow reference that compares every prompt's ids with every earlier request's."""

import gzip
import json
import random
from itertools import takewhile
from operator import eq

import pytest

from shards.inputs import Request
from tests.aggregator.store.test_stored import stored
from tests.models import model, shared
from tests.shards.texts import mixed
from tests.support import MS, codes, read_lines, record, tokenlane, write_lines
from tokenlane import Aggregator, TokenCounter, compare, open_run

REUSE = "select id, reusable_tokens, reuses from requests order by start_ns, id"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(id, start_ms, body, reply="", lasts_ms=50, **fields):
    """`body` may be just its messages, and `reply` just its content."""
    body = {"messages": body} if isinstance(body, list) else body
    chunk = {"t_ns": (start_ms + 10) * MS, **({"content": reply} if isinstance(reply, str) else reply)}
    return record(id, start_ms, request=body, chunks=[chunk], end_ns=(start_ms + lasts_ms) * MS) | fields


def words(seed, count=100):
    return "".join(random.Random(seed).choices([" one", " two", " three", " world", " 12", " é"], k=count))


def in_common(one, other):
    return sum(takewhile(bool, map(eq, one, other)))


def reusable(run):
    return {row["id"]: row["reusable_tokens"] for row in run.query(REUSE)}


def histories(rng, count=70):
    """Conversations that grow, fork, slide, are edited and are sent again, and that overlap in time."""

    def text(most):
        return rng.choice(
            [words(rng.random(), rng.randrange(1, most)), mixed(rng, most // 4), "世界你好" * (most // 40)]
        )

    system, found = said("system", words(0, 1500)), []
    chats = [[system] for _ in range(3)]
    for number in range(count):
        chat, step = rng.choice(chats), rng.choice(["grow"] * 5 + ["fork", "slide", "edit", "repeat"])
        if step == "fork":
            chats.append(chat := chat[: 1 + 2 * rng.randrange(1 + len(chat) // 2)])
        elif step == "slide":
            del chat[1:3]
        elif step == "edit":
            at = rng.randrange(len(chat))
            cut = rng.randrange(len(chat[at]["content"]) + 1)
            chat[at] = chat[at] | {"content": chat[at]["content"][:cut] + "x" + chat[at]["content"][cut + 1 :]}
        sent = chat[:-1] if step == "repeat" and chat[1:] else [*chat, said("user", "Q" + text(900))]
        reply, refused = f"A{text(200)}.", rng.random() < 0.1
        start, lasts = number * 100 + rng.randrange(300), rng.choice([50, 50, 700])
        found.append(exchange(f"r{number}", start, sent, reply, lasts, **{"status": 429} if refused else {}))
        chat[:] = [*sent, said("assistant", reply)]
    return found


def reference(counter, records):
    """Return what each request shares with each earlier one, by their ids."""

    def encode(text):
        return counter._backend.reference.encode([text], True)[0]

    earlier, found = {}, {}
    for it in sorted(records, key=lambda it: it["start_ns"]):
        ids = encode(counter.text_of(Request(it["request"])))
        held = {id: sent + reply * (end <= it["start_ns"]) for id, (sent, reply, end) in earlier.items()}
        found[it["id"]] = {id: min(in_common(ids, own), len(ids) - 1) for id, own in held.items()}
        if it.get("status", 200) < 400:
            earlier[it["id"]] = ids, encode(it["chunks"][0]["content"]), it["end_ns"]
    return found


@pytest.mark.parametrize("name", ["qwen3", "kimi-k2", "llama-3.1", "mistral-spm-v3", "gemma-3", "smollm2"])
def test_every_request_is_within_its_bounds_of_the_reference(name, run_of):
    records = histories(random.Random(name))
    rows = run_of(records, tokenizer=model(name), backend="auto").query(REUSE)
    expected = reference(TokenCounter(model(name)), records)
    for row in rows:
        shares = expected[row["id"]]
        assert -16 <= row["reusable_tokens"] - max(shares.values(), default=0) <= 1, row
        assert shares.get(row["reuses"], 0) >= row["reusable_tokens"], row
    assert len({row["reusable_tokens"] for row in rows}) > 25


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "requests.jsonl"
    path.write_bytes(gzip.decompress(shared("runs/llama-server-reuse/requests.jsonl.gz").read_bytes()))
    return open_run(path, tokenizer=model("smollm2"))


def test_a_real_servers_capture(capture):
    found = reusable(capture)
    for it in read_lines(shared("runs/llama-server-reuse/expected.jsonl")):
        assert -16 <= found[it["id"]] - it["reusable_tokens"] <= 1
    report = capture.report(by="case")
    assert {group.tags["case"]: group.cache_verdict for group in report.groups}["appends"] == "works"
    assert (report.cache_verdict, codes(report.to_dict())) == ("works", ["few_requests"])
    assert report.metrics.prefill_ms.count == 22


def test_each_way_to_lose_reuse_can_be_read_off_show(capture):
    clock, slid, edited, evicted = (capture.show(id).to_dict() for id in ("c1-2", "c2-2", "c3-3", "c5-0"))
    assert clock["parting"]["earlier"].startswith("c1-") and clock["parting"]["before"].count("<|im_start|>") == 1
    assert clock["parting"]["theirs"][0].isdigit() and clock["parting"]["ours"][0].isdigit()
    assert slid["parting"]["earlier"].startswith("c2-") and "<|im_start|>user\n" in slid["parting"]["before"][-30:]
    assert edited["parting"]["earlier"].startswith("c3-")
    assert edited["parting"]["ours"].startswith("[removed]")
    assert evicted["request"]["reusable_tokens"] > 40 > evicted["request"]["cached_tokens"]
    shown = str(capture.show("c1-2")).splitlines()
    at = next(at for at, line in enumerate(shown) if line.startswith("This prompt parts from request c1-"))
    theirs, ours, caret = (line[8:] for line in shown[at + 1 : at + 4])
    assert in_common(theirs, ours) == caret.index("^")


def test_it_is_the_same_however_the_run_is_counted(tiny, tmp_path, run_of):
    records = histories(random.Random(1))
    expected = run_of(records).query(REUSE)
    assert sum(row["reusable_tokens"] for row in expected) > 50_000

    def recorded(name, **options):
        """Two writers take turns, and a drain is stopped half way."""
        options = {"live": "off", "drain_on_exit": False, **options}
        with Aggregator(tiny, tmp_path / name, **options) as one, Aggregator(tiny, tmp_path / name, **options) as other:
            for number, it in enumerate(sorted(records, key=lambda it: it["end_ns"])):
                agg = (one, other)[number % 2]
                request = agg.request(it["request"], id=it["id"], t_ns=it["start_ns"])
                request.chunk(**it["chunks"][0])
                request.finish(status=it.get("status"), t_ns=it["end_ns"])
                if number % 9 == 0:
                    agg._recorder.flush()
                if number == 30:
                    agg.drain()
        return tmp_path / name

    ways = {"shards": ["--shards", 2], "unkept": [], "uncached": ["--no-cache", "--backend", "reference"]}
    for name, flags in ways.items():
        tokenlane("drain", recorded(name, keep_text=name != "unkept"), *flags)
        assert open_run(tmp_path / name).query(REUSE) == expected
    tokenlane("report", tmp_path / "shards", "--out", tmp_path / "merged")
    assert open_run(tmp_path / "merged").query(REUSE) == expected
    assert "did not keep their text" in str(open_run(tmp_path / "unkept").show("r9"))

    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None, protocol="tcp") as cluster:
        tokenlane("drain", recorded("dask"), "--dask", cluster.scheduler_address)
    assert open_run(tmp_path / "dask").query(REUSE) == expected


def test_a_run_of_an_earlier_format_has_it_once_it_is_recounted(tmp_path):
    folder = stored(2, tmp_path)
    tokenlane(
        "drain", folder / "run", "-t", folder / "tokenizer"
    )  # its backlog gets hashes, and its old rows have none
    before = reusable(open_run(folder / "run"))
    assert len(before) > 20 and set(before.values()) == {None}
    tokenlane("drain", folder / "run", "-t", folder / "tokenizer", "--recount")
    after = reusable(open_run(folder / "run"))
    assert None not in after.values() and after["r28"] > 1000


def test_models_salts_and_inputs_share_nothing(run_of, tiny, tmp_path):
    scopes = [{"model": "a"}, {"model": "b"}, {"model": "a", "cache_salt": "x"}, {"model": "a", "cache_salt": "y"}]
    bodies = [{"prompt": words(1) + words(n), **scope} for n, scope in enumerate(scopes * 2)]
    records = [exchange(str(n), n * 100, body) for n, body in enumerate(bodies)]
    assert [row["reuses"] for row in run_of(records).query(REUSE)] == [None] * 4 + ["0", "1", "2", "3"]
    files = write_lines(tmp_path / "one.jsonl", records[:4]), write_lines(tmp_path / "other.jsonl", records[4:])
    assert set(reusable(open_run(*files, tokenizer=tiny)).values()) == {0}


def test_prompts_of_ids_match_texts_and_replies(run_of):
    counter = TokenCounter(model("smollm2"))
    prompt, reply = (counter.encode([words(seed, 64).replace("é", "a").replace("12", "b").encode()]) for seed in (1, 2))
    text = words(2, 64).replace("é", "a").replace("12", "b")
    bodies = [{"prompt": prompt}, {"prompt": [*prompt, *reply, 5, 10**9]}, {"prompt": [prompt, prompt]}]
    records = [exchange(str(n), n * 100, body, text) for n, body in enumerate(bodies)]
    assert reusable(run_of(records, tokenizer=model("smollm2"))) == {"0": 0, "1": 128, "2": None}


@pytest.mark.parametrize(("name", "server"), [("qwen3", "none"), ("kimi-k2", "none"), ("gpt-oss", "vllm")])
def test_a_reply_with_reasoning_and_a_call_is_taken_as_its_template_writes_it(run_of, name, server):
    arguments = json.dumps({"text": words(2, 300)}, ensure_ascii=False)
    call = {"id": "functions.f:0", "type": "function", "function": {"name": "f", "arguments": arguments}}
    asked = [said("user", words(1))]
    called = [*asked, said("assistant", "", reasoning_content=words(3), tool_calls=[call])]
    called.append(said("tool", "Done", tool_call_id=call["id"]))
    replies = {"reasoning": words(3), "tool_calls": [call | {"index": 0}]}, "Yes"
    records = [exchange(str(n), n * 100, *pair) for n, pair in enumerate(zip([asked, called], replies, strict=True))]
    run = run_of(records, tokenizer=model(name), server=server)
    first, second = run.query("select * from requests order by start_ns")
    assert second["reusable_tokens"] > first["isl"] + (300 if name != "gpt-oss" else 80)


def test_reuse_ends_where_a_template_drops_old_reasoning(run_of):
    asked = [said("user", words(1))]
    again = [*asked, said("assistant", words(2), reasoning_content=words(3)), said("user", "And?")]
    records = [exchange("a", 0, asked, {"reasoning": words(3), "content": words(2)}), exchange("b", 100, again)]
    run = run_of(records, tokenizer=model("qwen3"))
    assert 0 <= run.get("a").isl - reusable(run)["b"] < 16
    assert run.show("b").to_dict()["parting"]["theirs"].startswith("<think>")


def test_a_prompt_with_an_image_has_none_and_gives_its_text_before_the_image(run_of):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [{"type": "text", "text": words(1)}, image, {"type": "text", "text": words(2)}]
    chats = [[said("user", parts)], [said("user", parts)], [said("user", words(1) + "\n" + words(2))]]
    usage = {"prompt_tokens": 900, "completion_tokens": 1}
    run = run_of([exchange(str(n), n * 100, chat, " a", usage=usage) for n, chat in enumerate(chats)])
    found = reusable(run)
    assert (found["0"], found["1"]) == (None, None)
    assert 0.4 < found["2"] / run.get("2").isl < 0.6
    assert run.report().reusable_rate > 0.4 and run.report(counts="server").reusable_rate is None


def with_cache(run_of, cached, count=40, apart_ms=100):
    """All prompts begin with the same 2,000 tokens, and go on with 500 of their own."""
    records = []
    for n in range(count):
        body = {"prompt": [7] * 2000 + [10 + n] * 500}
        usage = {"prompt_tokens": 2500, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached(n)}}
        records.append(exchange(f"r{n}", n * apart_ms, body, " a", usage=usage))
    return run_of(records)


@pytest.mark.parametrize(
    ("cached", "apart_ms", "verdict"),
    [
        (lambda n: 2000 if n else 20, 100, "works"),
        (lambda n: 1584 if n else 0, 100, "works"),  # blocks of 528
        (lambda n: 0 if n == 3 else 2000, 0, "works"),  # they reached the server in another order
        (lambda n: 0, 0, None),  # they started together
        (lambda n: 0, 100, "missed"),
        (lambda n: 2000 * (n % 2), 100, "missed"),
        (lambda n: 2499, 100, "warm"),
    ],
)
def test_what_the_servers_count_says_of_its_cache(run_of, cached, apart_ms, verdict):
    report = with_cache(run_of, cached, apart_ms=apart_ms).report()
    warned = {it.code: it.message for it in report.warnings if "cache" in it.code}
    assert (report.cache_verdict, report.reusable_rate) == (verdict, 0.8 * 39 / 40)
    assert list(warned) == {"missed": ["cache_missed"], "warm": ["warm_cache"]}.get(verdict, [])
    assert all("(r" in message for message in warned.values())
    assert ("The cache" in str(report)) == bool(verdict)


def test_both_rates_can_be_gated_and_compared(run_of):
    good, bad = (with_cache(run_of, lambda n, it=it: it * bool(n)) for it in (2000, 1000))
    gates = good.report(require=["reusable_rate>=80%", "cache_hit_rate>=70%"]).gates
    assert [gate.result for gate in gates] == ["failed", "passed"]
    found = compare(good, bad, fail_on=["cache_hit_rate:10%", "reusable_rate:10%"])
    assert [gate.result for gate in found.gates] == ["failed", "passed"]
    assert "Cache hit rate" in str(found)


def test_prompts_that_repeat_need_no_word_from_the_server(run_of, tiny, tmp_path):
    def level(load, seeds):
        prompts = [{"prompt": words(seed)} for seed in seeds]
        return [
            exchange(f"{load}-{n}", load * 9000 + n * 100, it, tags={"concurrency": load})
            for n, it in enumerate(prompts)
        ]

    def warns(run):
        return "prompts_repeat" in codes(run.report().to_dict())

    assert warns(run_of(level(1, [*range(10)] * 2)))
    assert not warns(run_of(level(1, [*range(30), 0])))
    assert not warns(run_of([record(n, n * 100) for n in range(20)]))  # a prompt that is only its template
    for seeds, expected in ((range(10), True), (range(10, 20), False)):
        files = (
            write_lines(tmp_path / "1.jsonl", level(1, range(10))),
            write_lines(tmp_path / "2.jsonl", level(2, seeds)),
        )
        assert warns(open_run(*files, tokenizer=tiny)) == expected


def test_conversations_are_found_without_tags(run_of):
    chats, records = [[said("system", words(0))] for _ in range(4)], []
    for turn in range(3):
        for number, chat in enumerate(chats):
            chat.append(said("user", words((number * turn) + 1)))  # all begin alike
            marked = [{"type": "text", "text": chat[-1]["content"], "cache_control": {"type": "ephemeral"}}]
            records.append(exchange(f"{number}-{turn}", len(records) * 100, [*chat[:-1], said("user", marked)], " a"))
            chat.append(said("assistant", f" a{number}"))
    records.append(exchange("alone", 5000, [said("user", "x"), said("assistant", "y"), said("user", "z")]))
    found = run_of(records).report().conversations
    assert [(turn.turn, turn.requests) for turn in found.by_turn] == [(1, 5), (2, 4), (3, 4)]
    assert (found.whole.count, found.whole.turns.max) == (5, 3)
    assert found.by_turn[2].reusable_rate > 0.6


@pytest.mark.parametrize("block", [512, 64, 100])
def test_a_traces_ids_are_equal_where_the_tokens_so_far_are(tiny, tmp_path, block):
    records, counter = histories(random.Random(2), 25), TokenCounter(tiny)
    path = write_lines(tmp_path / "requests.jsonl", records)
    flags = [] if block == 512 else ["--block", block]
    lines = list(map(json.loads, tokenlane("export", path, "-t", tiny, "--format", "mooncake", *flags).stdout.split()))
    records.sort(key=lambda it: it["start_ns"])
    starts, ids = {}, {}
    for it, line in zip(records, lines, strict=True):
        [tokens] = counter._backend.reference.encode([counter.text_of(Request(it["request"]))], True)
        assert list(line) == ["timestamp", "input_length", "output_length", "hash_ids"]
        assert line["timestamp"] == (it["start_ns"] - records[0]["start_ns"]) // MS
        assert line["input_length"] == len(tokens)
        for end, id in zip(range(block, len(tokens) + block, block), line["hash_ids"], strict=True):
            assert starts.setdefault(id, tokens[:end]) == tokens[:end]
            assert block % 16 or ids.setdefault(tuple(tokens[:end]), id) == id
    assert list(starts) == list(range(len(starts)))
    assert 2 * len(starts) < sum(len(line["hash_ids"]) for line in lines)


def test_a_trace_says_what_it_lacks(tiny, tmp_path):
    held = exchange("held", 0, {"input": "Hi", "previous_response_id": "x"}, usage={"prompt_tokens": 600})
    path = write_lines(tmp_path / "requests.jsonl", [held, held, held | {"usage": None}, {"start_ns": "bad"}])
    done = tokenlane("export", path, "-t", tiny, status=3)
    assert [json.loads(line)["hash_ids"] for line in done.stdout.split()] == [[0, 1], [2, 3]]
    assert "2 requests left out" in done.stderr and "2 requests share no id" in done.stderr
