import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

from aggregator.figures.definitions import DEFINITIONS
from aggregator.model.codes import Code
from aggregator.render.page import html, redact, sketch, wording
from tests.aggregator.comparison.simulated import records, run
from tests.aggregator.readers import samples
from tests.fixtures import fixture
from tests.models import missing, model
from tests.support import chat, record, tokenlane, write_lines
from tokenlane import Aggregator, SetupError, compare, open_run

QUIET = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
MARKUP = '</text></svg><img src="x" onerror="alert(1)"><script>alert(2)</script>{{7*7}}'
SECRET = "The quarterly merger with Zanzibar is confidential"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        missing("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{name}" for name in QUIET])


@pytest.fixture
def visit(browser, tmp_path):
    """Open a result's page, or one that is written already, and check what holds for every page."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(120_000)

    def opened(result):
        path = result
        if not isinstance(result, Path):
            path = tmp_path / "page.html"
            result.write_html(path)
        page, events = context.new_page(), []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.goto(path.as_uri())
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("script, img, iframe, a").count() == 0
        assert not re.search(r"\b(nan|inf|None)\b", page.inner_text("body"))
        assert events == []
        return page

    yield opened
    context.close()


@pytest.fixture
def reported(tmp_path, tiny):
    def report(lines, **options):
        if lines:
            return open_run(write_lines(tmp_path / "in", lines), tokenizer=tiny).report(**options)
        with Aggregator(tiny, **options) as agg:
            return agg.drain()

    return report


def test_a_real_capture_s_page(visit):
    report = open_run(fixture("runs/llama-server/requests.jsonl"), tokenizer=model("smollm2")).report(slo="ttft_ms:400")
    page, data = visit(report), report.to_dict()
    assert f"{data['metrics']['tpot_ms']['p50']:.2f}" in page.inner_text("#headline")
    assert "Goodput" in page.inner_text("#headline")
    assert "few_requests" in page.inner_text("#warnings")
    for fact in (data["tokenizer"]["name"], data["tokenizer"]["digest"], "default"):
        assert fact in page.inner_text("#method")
    assert [page.locator(f"#{name} svg").count() for name in ("distributions", "timeline", "lengths")] == [6, 6, 3]
    assert page.locator('svg[aria-label="TTFT (ms), by ISL (tokens)"] use[style*="#3b7be0"]').count() == 20
    rows = open_run(fixture("runs/llama-server/requests.jsonl"), tokenizer=model("smollm2"))
    slowest = rows.query("select id from requests order by e2e_ms desc limit 10")
    assert page.locator("#slowest td:first-child").all_inner_texts() == [row["id"] for row in slowest]


@pytest.mark.parametrize("how", ["groups", "sources", "tag"])
def test_load_levels_give_a_curve(visit, tmp_path, tiny, how):
    tag = {"groups": "step", "sources": "other", "tag": "concurrency"}[how]
    levels = {f"c{n}": records(n, 30, users=n, begin_ms=n * 1e4, tags={tag: f"c{n}"}) for n in (2, 8, 32)}
    if how != "sources":
        levels = {"all": [line for lines in levels.values() for line in lines]}
    inputs = [write_lines(tmp_path / name, lines) for name, lines in levels.items()]
    page = visit(open_run(*inputs, tokenizer=tiny).report(by=["step"] * (how == "groups")))
    assert page.locator("#load svg").count() == 4
    names = page.locator("#load td:first-child").all_inner_texts()
    assert [re.split("[=/]", name)[-1] for name in names] == ["c2", "c8", "c32"]


def test_a_page_does_not_round_goodput_up(reported, tmp_path):
    reported([record("a"), record("b"), record("c", status=500)], slo="ttft_ms:500").write_html(tmp_path / "page")
    assert "66.6% meet the SLO" in (tmp_path / "page").read_text()


def test_a_comparison_s_page(visit, tmp_path, tiny):
    a, b = run(tmp_path / "a", 1), run(tmp_path / "b", 2, slower=1.2)
    page = visit(compare(a, b, tokenizer=tiny, fail_on="tpot_ms.p50:5%"))
    assert "Gate failed: TPOT (ms) p50 may get at most 5% worse" in page.inner_text("#gates")
    assert page.locator('#distributions path[style*="#e8852a"][style*="dasharray"]').count() == 4
    assert "worse" in page.locator("#changes tr", has_text="TPOT (ms) p50").inner_text()
    assert page.locator("#distributions svg").count() == 4  # ISL and OSL do not vary


def test_failures_lead_a_comparison(visit, tmp_path, tiny):
    failing = write_lines(tmp_path / "b", records(2, 30) + records(3, 10, status=503))
    tile = visit(compare(run(tmp_path / "a", 1, count=40), failing, tokenizer=tiny)).locator(".tile").first
    assert tile.inner_text().split("\n") == ["Failed requests", "25%", "worse", "0% → 25%"]


def test_users_text_stays_text(visit, tmp_path, tiny):
    names = [MARKUP, r"$\frac{a$ <b>&amp; 中文", "\x00\u202e" + "long" * 2000]
    lines = [
        line | {"id": f"{MARKUP}{n}"}
        for n, name in enumerate(names)
        for line in records(n, 10, slower=1 + 3 * (n == 1), users=n * 4 + 1, tags={"<i>": name}, finish_reason="<u>")
    ]
    lines.append(record("bad", error=MARKUP, tags={"<i>": MARKUP}))
    path = write_lines(tmp_path / "<b>.jsonl", lines)
    options = {"tokenizer": tiny, "by": "<i>"}
    for result in (open_run(path, **options).report(), compare(path, path, **options, fail_on="tpot_ms.p50:5%")):
        page = visit(result)
        assert page.locator("td.long").first.inner_text() == MARKUP
        assert f"{MARKUP}0" in page.inner_text("body") or f"{MARKUP}1" in page.inner_text("body")
        assert names[1] in page.locator("#load svg text").all_text_contents()
        assert page.locator("u").count() == 0


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "There are no requests"),
        (records(1, 5, status=500), "No request succeeded"),
        ([record("a", tokens=1)], "Slowest requests"),
        ([record("a", ttft_ms=0, tokens=0)], "Slowest requests"),
        ([record(str(n), n) for n in range(9)] + [{"no": "request"}], "Incomplete"),
    ],
    ids=["empty", "failed", "one", "instant", "constant"],
)
def test_a_run_with_little_to_show_has_a_clear_page(visit, reported, lines, message):
    report = reported(lines, slo="ttft_ms:500")
    assert message in visit(report).inner_text("body")
    assert "against" in visit(compare(report, report)).title()


def test_every_definition_beside_the_default(visit, reported):
    text = visit(reported(records(1, 20), definition="all", percentiles=[99.9])).inner_text("#figures")
    assert "each tool's definitions" in text and "TPOT p99.9 (ms)" in text and DEFINITIONS["guidellm"].why in text


def test_no_prompt_reaches_a_page(tmp_path, tiny):
    asked = chat(SECRET)
    lines = [
        record("ok", request=asked, chunks=[{"t_ns": 5, "content": SECRET}]),
        record("echo", request=asked, status=400, error=f"cannot parse {SECRET[14:35]!r}"),
        record("bare", request=asked, error=SECRET),
        record("frame", request=asked, chunks=[{"t_ns": 5, "sse": f"data: {SECRET}\n\ndata: [DONE]\n\n"}]),
        record("plain", request=asked, status=503, error="Slow down"),
        {"start_ns": SECRET, SECRET: 1},
    ]
    path = write_lines(tmp_path / "in", lines)
    tokenlane("report", path, "-t", tiny, "--out", tmp_path / "run", "--html", tmp_path / "run/a.html", status=3)
    compare(path, tmp_path / "run").write_html(tmp_path / "run/b.html")
    for page in (tmp_path / "run").glob("[ab].html"):
        assert not re.search("Zanzibar|merger", page.read_text())
        assert "HTTP 503: Slow down" in page.read_text()


def test_an_error_is_left_out_where_the_prompt_is_gone(tmp_path, tiny):
    with Aggregator(tiny, keep_text=False) as agg:
        agg.request(chat(SECRET)).fail(SECRET)
        agg.drain().write_html(tmp_path / "page")
    assert "Zanzibar" not in (tmp_path / "page").read_text()
    assert "Left out" in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("message", "prompt", "free"),
    [
        ("rate limit reached for this user", "Tell me a story", True),
        ("bad input: TELL  ME\na STORY", "Tell me a story", False),
        (json.dumps("bad: one\ntwo\nsix\nten"), "one\ntwo\nsix\nten", False),
        (json.dumps("bad: 机密合并"), "这是机密合并计划", False),
        ("bad: 'Hi'", "Hi", False),
        ("this failed", "Hi", True),
        ("anything", [1, 2, 3], False),
    ],
)
def test_quotes_are_found_however_they_are_spelled(message, prompt, free):
    assert redact.is_free(message, {"model": "this", "prompt": prompt}) == free


def test_a_page_does_not_grow_with_the_run(reported, tmp_path):
    sizes = []
    for count in (2 * sketch.POINTS, 8 * sketch.POINTS):
        reported(records(1, count, tokens=2)).write_html(tmp_path / "page")
        sizes.append((tmp_path / "page").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0] < 2_000_000


def test_a_page_shows_the_run_as_it_was_reported_and_is_reproducible(tiny, tmp_path):
    with Aggregator(tiny) as agg:
        agg.request(chat(), id="early").finish()
        report = agg.drain()
        report.write_html(tmp_path / "before")
        agg.request(chat(), id="late").finish()
        agg.drain()
        report.write_html(tmp_path / "after")
    assert (tmp_path / "before").read_text() == (tmp_path / "after").read_text()
    assert ">early<" in (tmp_path / "after").read_text()
    with pytest.raises(SetupError, match="cannot write the page"):
        report.write_html(tmp_path)


@pytest.mark.parametrize("command", [["report", "in"], ["compare", "in", "in"], ["drain", "in", "--follow"]])
def test_an_unwritable_path_fails_before_the_work(tmp_path, command):
    done = tokenlane(*command, "-t", "./absent", "--html", "no/page.html", cwd=tmp_path, status=2)
    assert done.stderr.startswith("tokenlane: cannot write the page no/page.html: No such file")


def test_a_failed_command_leaves_files_as_they_were(tmp_path, tiny):
    path = run(tmp_path / "in", 1, count=3)
    before = path.read_text()
    assert "would overwrite an input" in tokenlane("report", path, "-t", tiny, "--html", path, status=2).stderr
    for page in (path, tmp_path / "new"):
        tokenlane("report", tmp_path / "absent", "-t", tiny, "--html", page, status=2)
    assert (path.read_text(), list(tmp_path.iterdir())) == (before, [path])


def test_a_file_without_start_times_has_latencies_but_no_timeline(visit, tmp_path):
    run = samples.load(tmp_path, [samples.sglang(10)], counts="server")
    assert "does not say when each request started" in visit(run.report()).inner_text("#timeline")
    comparison = compare(run, run)
    changes = comparison.to_dict()["changes"]
    assert changes["ttft_ms.p50"]["verdict"] == "within noise"
    assert "no start times" in changes["throughput.requests_per_s"]["reason"]
    assert "not judged" in visit(comparison).inner_text("#changes")


@pytest.fixture(scope="module")
def eight_levels(tiny, tmp_path_factory):
    levels = [
        records(n, 100, slower=1 + users / 16, users=users, begin_ms=n * 1e5, tags={"concurrency": users})
        for n, users in enumerate(2**n for n in range(8))
    ]
    path = write_lines(tmp_path_factory.mktemp("sweep") / "sweep", [line for lines in levels for line in lines])
    report = open_run(path, tokenizer=tiny).report(slo="tpot_ms:50,ttft_ms:100", gpus=2, require="error_rate<1%")
    report.write_html(path.with_suffix(".html"))
    return path.with_suffix(".html")


def test_a_sweep_leads_with_its_capacity_and_draws_every_level(visit, eight_levels):
    page = visit(eight_levels)
    assert "concurrency=16" in page.inner_text("#headline .tile") and "TPOT within 50 ms" in page.inner_text(
        "#headline"
    )
    assert "concurrency=32" in page.inner_text("#capacity") and "Gate passed" in page.inner_text("#gates")
    colours = set(re.findall("#\\w{6}", page.inner_html("#distributions .legend")))
    assert len(colours) == 8
    for chart in page.locator(":is(#distributions, #timeline, #load) svg").all():
        assert colours <= set(re.findall("#\\w{6}", chart.inner_html()))
    for chart in page.locator('svg[aria-label^="TPOT"]').all():
        assert "limit 50" in chart.text_content()
    assert (
        "16 (capacity)" in page.locator('svg[aria-label^="Output tokens/s per GPU at each concurrency"]').text_content()
    )
    assert "ISL is 9 tokens in every request" in page.inner_text("#lengths")


def test_a_phone_shows_what_decides_and_keeps_row_names(visit, eight_levels):
    page = visit(eight_levels)
    page.set_viewport_size({"width": 375, "height": 700})
    name, share, speed = (page.locator("#load .best td").nth(n) for n in range(3))
    assert share.inner_text() == "100.0%" and speed.bounding_box()["x"] + speed.bounding_box()["width"] < 375
    left = name.bounding_box()["x"]
    assert page.locator("#load .card").evaluate("card => (card.scrollLeft = 200, card.scrollLeft)") == 200
    assert name.bounding_box()["x"] == pytest.approx(left, abs=1)
    hidden = "cards => cards.filter(it => it.scrollWidth > it.clientWidth && !it.previousElementSibling.offsetHeight)"
    assert page.locator("div.card").evaluate_all(hidden) == [] and page.locator("#load .cue").is_visible()


def test_dark_mode_has_light_text_and_print_loses_no_column(visit, eight_levels):
    def lightness(selector, name):
        colour = page.locator(selector).first.evaluate(f"it => getComputedStyle(it).{name}")
        return sum(map(float, re.findall(r"[\d.]+", colour)[:3])) / 3

    page = visit(eight_levels)
    page.emulate_media(color_scheme="dark")
    assert lightness("svg text", "fill") > 150 > 50 > lightness("#load td", "backgroundColor")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 718, "height": 1000})  # A4, less the usual margins
    assert lightness("body", "color") < 50 and not page.locator("#load .cue").is_visible()
    assert max(table.bounding_box()["width"] for table in page.locator("table").all()) <= 718


def test_an_estimate_is_marked_in_the_headline_and_requests_in_flight_have_whole_ticks(visit, reported):
    lines = [record(str(n), 1000 * n, usage={"prompt_tokens": 9, "completion_tokens": 500}) for n in range(20)]
    page = visit(reported([*lines, record("bad", status=500)], counts="server"))
    assert "an estimate for 20 of 20" in page.locator(".tile", has_text="TPOT").inner_text()
    ticks = page.locator('svg[aria-label^="Requests in flight"] text').all_text_contents()
    assert "0" in ticks and not any("." in tick for tick in ticks)


def test_a_change_past_its_track_is_drawn_at_the_end():
    assert [html._place(percent, 50) for percent in (-3, 20, 400, -90)] == [47, 70, 100, 0]


def test_two_sweeps_are_headed_by_their_levels(visit, tmp_path, tiny):
    def sweep(name, slower):
        levels = [
            records(n, 100, slower=slower[n], users=2**n, begin_ms=n * 1e5, tags={"concurrency": 2**n}) for n in (0, 1)
        ]
        return write_lines(tmp_path / name, [line for lines in levels for line in lines])

    gates = ["tpot_ms.mean:5%", "error_rate"]
    page = visit(compare(sweep("a", (1, 4)), sweep("b", (1, 6)), tokenizer=tiny, fail_on=gates))
    head, same, slower = page.locator("#headline tr").all_inner_texts()
    assert head.startswith("concurrency") and "worse" not in same and "+50.0% worse" in slower
    failed, passed = page.locator("#gates p").all_inner_texts()
    assert "Gate failed: TPOT (ms) mean at concurrency=2" in failed and "holds in every group" in passed
    assert page.locator("#changes table").count() == 2 and "several_load_levels" not in page.inner_text("body")


@pytest.fixture(scope="module")
def three_engines(tiny, tmp_path_factory):
    """Every column that a table can have, and a test that failed at a steady rate."""
    lines = []
    for place, (engine, users) in enumerate(itertools.product(("vllm", "sglang", "llama.cpp"), (2, 4, 8, 16))):
        slower, tags = 1 + users / (4 << place // 4), {"engine": engine, "concurrency": users}
        usage = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
        lines += records(place, 40, slower, users, begin_ms=place * 1e5, tags=tags, usage=usage)
    path = write_lines(tmp_path_factory.mktemp("engines") / "sweep", lines)
    report = open_run(path, tokenizer=tiny).report(
        slo="tpot_ms:48",
        attainment="90%",
        gpus=2,
        cost_per_hour=3,
        title=MARKUP,
        meta={"<i>": "<u>"},
        require="capacity.output_tokens_per_s>=1",
        by=["engine", "concurrency"],
    )
    report.write_html(path.with_suffix(".html"))
    return path.with_suffix(".html")


def strokes(chart):
    """Return the colour and the x of each point of each thick line of a chart."""
    found = chart.locator("path[clip-path]").evaluate_all(
        "all => all.map(it => [it.style.stroke, it.style.strokeWidth, it.style.strokeDasharray, it.getAttribute('d')])"
    )
    lines = [(colour, path) for colour, width, dashes, path in found if float(width or 1) > 1.1 and not dashes]
    return [(colour, [float(x) for x in re.findall(r"[ML] (\S+)", path)]) for colour, path in lines]


def test_three_sweeps_are_ranked_and_have_a_line_each(visit, three_engines):
    page = visit(three_engines)
    assert page.inner_text("h1") == MARKUP and "<i>=<u>" in page.inner_text("#about")
    rows = [row.split("\t")[:3] for row in page.locator("#ranking tr").all_inner_texts()[1:]]
    assert rows == [
        ["llama.cpp", "1", "at least concurrency=16"],
        ["sglang", "2", "concurrency=8"],
        ["vllm", "3", "concurrency=4"],
    ]
    lines = strokes(page.locator('#load svg[aria-label^="TPOT"]'))
    assert len({colour for colour, _ in lines}) == len(lines) == 3
    assert all(len(xs) == 4 and xs == sorted(xs) for _, xs in lines)  # no zigzag
    assert page.locator("#load .legend span").count() == page.locator("#load .best").count() == 3


def test_a_sweep_s_levels_follow_one_another_on_one_clock(visit, eight_levels):
    page = visit(eight_levels)
    spans = strokes(page.locator('#timeline svg[aria-label^="Requests in flight"]'))
    assert len(dict(spans)) == 8
    for (_, earlier), (_, later) in itertools.pairwise(spans):
        assert max(earlier) == pytest.approx(min(later), abs=0.01)
    dots = page.locator('#timeline svg[aria-label^="TTFT"] use[style*="fill:"]')
    places = dots.evaluate_all("all => all.map(it => [it.style.fill, it.x.baseVal.value])")
    own = [(dict(spans)[colour], x) for colour, x in places if colour in dict(spans)]
    assert len(own) == 800 and all(min(span) - 0.01 <= x <= max(span) for span, x in own)


def test_each_tile_of_a_sweep_is_of_one_named_level(visit, reported):
    usage = {"prompt_tokens": 9, "completion_tokens": 500}
    lines = [it for n in (1, 4) for it in records(n, 10 * n, users=n, begin_ms=n * 1e5, tags={"users": n}, usage=usage)]
    page = visit(reported(lines, counts="server"))
    tiles = page.locator("#headline .tile").all_inner_texts()
    assert len(tiles) == 6 and all(tile.endswith("users=4") for tile in tiles)
    assert "an estimate for 40 of 40" in tiles[2]


def test_failures_are_drawn_as_a_rate(visit, reported):
    lines = [record(str(n), 100 * n, status=500 if n % 2 else None) for n in range(238)]
    page = visit(reported(lines, slice="10s"))  # the last slice is 14 s wide
    [path] = page.locator('svg[aria-label^="Failed requests/s"] path[style*="stroke-width: 1.4"]').all()
    heights = [float(y) for y in re.findall(r"[ML] \S+ (\S+)", path.get_attribute("d"))]
    assert len(heights) >= 4 and max(heights) - min(heights) < 6  # of a chart 125 high


def test_compared_sweeps_state_their_limits_and_have_a_line_each(visit, tmp_path, tiny):
    for seed, name in enumerate("abc"):
        levels = [records(seed, 20, 1 + seed, n, begin_ms=n * 1e5, tags={"users": n}) for n in (1, 2, 4)]
        write_lines(tmp_path / name, [line for lines in levels for line in lines])
    for names in ("ab", "abc"):
        flags = ["-t", tiny, "--slo", "tpot_ms:30", "--attainment", "90%", "--html", "page.html"]
        tokenlane("compare", *names, *flags, cwd=tmp_path)
        page = visit(tmp_path / "page.html")
        said = page.inner_text("#capacity")
        assert "TPOT within 30 ms; a level passes if 90% do" in said and said.count("Capacity of") == len(names)
        assert len(dict(strokes(page.locator('#load svg[aria-label^="TPOT"]')))) == len(names)
        assert page.locator("#changes table").count() == 3


@pytest.mark.parametrize("width", [375, 800, 1000, 1100, 1200, 1300, 1600])
def test_a_table_says_so_exactly_when_it_scrolls(visit, three_engines, width):
    page = visit(three_engines)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    seen = page.locator("div.card").evaluate_all(
        "all => all.map(it => [it.scrollWidth > it.clientWidth, it.previousElementSibling.offsetHeight > 0])"
    )
    assert all(scrolls == says for scrolls, says in seen)
    assert width > 375 or any(scrolls for scrolls, _ in seen)


def test_a_printed_page_has_no_text_under_8_pt(visit, three_engines, tmp_path, tiny):
    sizes = """() => [...document.querySelectorAll("main *")]
        .filter(it => it.checkVisibility() && [...it.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
        .map(it => parseFloat(getComputedStyle(it).fontSize) * (it.ownerSVGElement?.getScreenCTM().a ?? 1) * 0.75)"""
    a, b = run(tmp_path / "a", 1), run(tmp_path / "b", 2, slower=3)
    for result in (three_engines, compare(a, b, tokenizer=tiny)):
        page = visit(result)
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 718, "height": 1000})  # A4, less the page's margins
        assert min(page.evaluate(sizes)) >= 8
        assert page.evaluate("document.documentElement.scrollWidth") == 718  # or the browser would shrink it all


def test_a_page_spells_out_its_terms_and_gives_advice_in_words(visit, three_engines, reported):
    lines = [
        record(str(n), 1000 * n, tags={"users": 1 + n // 5}, finish_reason="stop" if n else None) for n in range(9)
    ]
    report = reported(lines, require="ttft_ms.p99<1")
    assert "--" in str(report)
    for result in (three_engines, report, compare(report, report)):
        text = visit(result).inner_text("body")
        assert not re.search(r"--[a-z]|tokenlane [a-z]|_ms\b|_per_s", text)
        for words in ("time to first token", "time per output token", "end-to-end", "input and output length"):
            assert words in text
    assert "Run a longer test" in text and "p1 is the slow end" in visit(report).inner_text("#speed")


def test_no_warning_reaches_a_page_with_a_flag_in_it():
    for code in Code:
        said = wording.in_words(re.sub(r"{flags}", "--by a --by b", code.message), code)
        assert not re.search(r"--[a-z]|tokenlane [a-z]| -t\b", said), said
