"""`Aggregator`: what a runner embeds. It ties the recorder, the live lane and the drain to one run directory."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from aggregator.api.report import Report
from aggregator.live import process_hooks
from aggregator.live.recorder import Recorder, Request, begin
from aggregator.model.options import Options, chosen_options, shard_blocks, with_defaults
from aggregator.model.row import Row
from shards import gil
from shards.errors import CannotWrite, SetupError, describe
from shards.options import StrPath

if TYPE_CHECKING:
    from aggregator.counting.run_folder import RunFolder
    from aggregator.live.lane import Lane

log = logging.getLogger("tokenlane")


class Aggregator:
    """Records a load test's requests and counts their tokens.

    `tokenizer` loads now, so that a wrong one fails before the test is spent. Without `run_dir`, the run lives in a
    temporary directory for as long as this object does. Options are the command line's, as keywords.

        with Aggregator("Qwen/Qwen3-8B") as agg:
            req = agg.request({"messages": [{"role": "user", "content": "Hi"}]})
            req.chunk("Hello")
            req.finish()
            print(agg.drain())
    """

    def __init__(
        self,
        tokenizer: StrPath | None = None,
        run_dir: StrPath | None = None,
        *,
        config: StrPath | None = None,
        **options: Unpack[Options],
    ) -> None:
        # Everything heavy is imported here, so that no import holds the GIL once the test is running.
        from aggregator.api import figures  # noqa: F401
        from aggregator.counting import run_folder
        from aggregator.counting.units import SETUP, CacheUse
        from aggregator.live import lane
        from aggregator.live.snapshot import Running
        from aggregator.report import build
        from aggregator.store.files import Scratch
        from aggregator.store.index import Index
        from shards.pool.preloaded import Preloaded

        chosen = chosen_options({**options, "tokenizer": tokenizer}, config)
        build.check(with_defaults(chosen))
        self._live = with_defaults(chosen)["live"]
        if self._live == "thread" and process_hooks.has_green_threads():
            self._live = "shard"  # a lane that is a greenlet would stall the runner's own
        self._scratch = None if run_dir else Scratch()
        self.run_dir = self._scratch.path if self._scratch else Path(run_dir or "").expanduser().absolute()

        def prepare() -> RunFolder:
            prepared = run_folder.create(self.run_dir, chosen, durable=not self._scratch)
            prepared.counter().warm()
            prepared.scratch, prepared.embedded = self._scratch, True
            return prepared

        self._folder = lane.load_pinned(prepare, chosen.get("cpus")) if self._live == "thread" else prepare()
        self._lock = threading.RLock()
        self._closed = self._stuck = False
        self._missed = 0  # by a forked child that could not yet become a writer
        self._lane: Lane | None = None
        self._recorder: Recorder | None = None
        self._last: Recorder | None = None  # outlasts `close`
        self._written: list[str] = []
        self._running = Running(self._folder.settings)
        self._cache = CacheUse()
        self._index = Index([self._folder.part(self._written)])
        self._preloaded: Preloaded | None = None
        _aggregators.add(self)
        if (given := self._folder.settings)["shards"] and given["drain_on_exit"] and not given["dask"]:
            self._preloaded = Preloaded(shard_blocks(given), SETUP, self._folder.job)
        self._begin()
        if self._lane:
            self._lane.loaded.wait()

    def _begin(self) -> Recorder:
        """Become a writer: at the start, and again in a forked child, which may not share its parent's files."""
        from aggregator.live.lane import Lane

        with self._lock:
            if self._closed:
                raise RuntimeError("the Aggregator is closed")
            if self._recorder:
                return self._recorder
            try:
                recorder = Recorder(self.run_dir, self._folder.manifest.keep_text, not self._scratch, self._missed)
            except OSError as error:
                raise CannotWrite(f"cannot write to {self.run_dir} ({describe(error)}); choose another") from None
            self._written[:] = [recorder.name]
            if self._live != "off":
                self._lane = Lane(self._folder, recorder.name, self._running, self._cache, self._live == "shard")
            self._recorder = self._last = recorder
            self._forget_exit = process_hooks.at_exit(self._seal)
            return recorder

    def _begin_in_child(self) -> Recorder | None:
        try:
            return self._begin()
        except SetupError as error:
            if not self._missed:
                log.warning("requests are being dropped: %s", error)
            self._missed += 1
            return None

    def request(
        self,
        body: Mapping[str, Any] | bytes | str,
        id: object = None,
        tags: Mapping[str, Any] | None = None,
        scheduled_ns: int | None = None,
        t_ns: int | None = None,
    ) -> Request:
        """Start a request. `body` is what is sent, and is copied at once. `scheduled_ns` is when it was due."""
        return begin(self._recorder or self._begin_in_child(), body, id, tags, scheduled_ns, t_ns)

    def snapshot(self) -> dict[str, Any]:
        """Return running figures and the backlog. It reads no file and waits for nothing."""
        last, figures = self._last, self._running.figures
        opened, ended, dropped = (len(last.open), last.ended, last.dropped) if last else (0, self._missed, self._missed)
        return {
            **figures,
            "open": opened,
            "ended": ended,
            "dropped": dropped,
            "backlog": max(0, ended - dropped - figures["counted"]),
            "cache_hit_rate": self._cache.hit_rate,
            "live": self._live if self._lane and self._lane.alive else "off",
        }

    def drain(self, timeout: float | None = None) -> Report:
        """Count every request that has ended, and report on them. Open requests stay open.

        If `timeout` seconds pass first, the report is incomplete, and the next drain goes on from there.
        """
        return self._report(self._count(timeout))

    async def adrain(self, timeout: float | None = None) -> Report:
        """As `drain`, without holding up the event loop."""
        import asyncio

        cancelled = threading.Event()
        try:
            return await asyncio.to_thread(lambda: self._report(self._count(timeout, cancelled)))
        finally:
            cancelled.set()

    def _count(self, timeout: float | None, cancelled: threading.Event | None = None) -> str | None:
        """Return why rows cannot be stored, if they cannot."""
        from aggregator.counting.drain import Drain
        from aggregator.live.lane import Pace

        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def stop() -> bool:
            return time.monotonic() >= deadline or bool(cancelled and cancelled.is_set())

        recorder = self._recorder
        # Even a deadline that has passed leaves a sound disk the time to take what has ended.
        grace = time.monotonic() + 1
        while recorder and not (flushed := recorder.flush(0.05)) and not (stop() and time.monotonic() > grace):
            pass
        self._stuck = bool(recorder and not flushed)
        # While the runner is at work, share the GIL as the lane does.
        pace = Pace(1.0, stop) if cancelled or (recorder and recorder.open) else None
        with self._lock:
            preloaded, self._preloaded = self._preloaded, None
        drain, lane = Drain(self._folder, self._written, pace, preloaded, cache=self._cache), self._lane
        if lane:
            lane.hurry(True)
        try:
            drain.run(stop, watch=self._running.update)
        finally:
            if lane:
                lane.hurry(False)
            if preloaded and preloaded.ready:
                self._preloaded = preloaded
            if self._closed:
                self._dismiss()
        return drain.trouble

    def _report(self, trouble: str | None) -> Report:
        from aggregator.report import build
        from aggregator.report.integrity import Own

        last, folder = self._last, self._folder
        # After a flush, what is queued has ended since the drain began.
        own = Own(last.name, len(last.open), last.dropped, last.queued if self._stuck else 0) if last else None
        return Report(
            build.apart(build.Order([folder.part(list(self._written))], folder.settings, trouble, own)), folder
        )

    def get(self, id: object) -> Row:
        """Return the row of an ended request, counting the backlog first if need be. Raises KeyError."""
        try:
            return self._index.get(id)
        except KeyError:
            self._count(None)
        return self._index.get(id)

    def _dismiss(self) -> None:
        with self._lock:
            preloaded, self._preloaded = self._preloaded, None
        if preloaded:
            preloaded.dismiss()

    def _seal(self) -> None:
        with self._lock:
            recorder, self._recorder, self._closed = self._recorder, None, True
            if recorder:
                self._forget_exit()
                recorder.close()
                if self._lane:
                    self._lane.stop()

    def close(self) -> None:
        """Mark open requests unfinished, close the journal and, unless `drain_on_exit=False`, drain."""
        was_recording = self._recorder is not None
        self._seal()
        if was_recording and self._folder.settings["drain_on_exit"] and (trouble := self._count(None)):
            log.warning("rows cannot be stored (%s); later, run: tokenlane drain %s", trouble, self.run_dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._seal()  # Ctrl-C means now. The journal is whole, and a drain can follow.
            self._dismiss()
        else:
            self.close()

    def _forked(self) -> None:
        from aggregator.live.snapshot import Running

        if self._recorder:
            self._recorder.disown()
            self._forget_exit()
        if self._lane:
            self._lane.disown()
        self._lock, self._running, self._missed = threading.RLock(), Running(self._folder.settings), 0
        self._recorder = self._last = self._lane = self._preloaded = None
        self._written.clear()
        self._index.reset()


_aggregators: weakref.WeakSet[Aggregator] = weakref.WeakSet()


def _after_fork() -> None:
    # Under gevent the lane forks to start its shard. A pause in that fork would run the runner's greenlets there.
    gil.pause.set(None)
    for aggregator in _aggregators:
        aggregator._forked()


os.register_at_fork(after_in_child=_after_fork)
