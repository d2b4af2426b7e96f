"""`Aggregator`: what a runner embeds. It ties the recorder, the live lane and the drain to one run directory."""

from __future__ import annotations

import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from aggregator.api.report import Report
from aggregator.live import process_hooks, threads
from aggregator.live.recorder import PATIENCE_S, Recorder
from aggregator.live.request import Request, begin
from aggregator.live.strays import Strays
from aggregator.model.options import Options, chosen_options, shard_blocks
from aggregator.model.row import Row
from shards import unpatched
from shards.errors import BadRun, CannotWrite, SetupError, describe
from shards.options import StrPath
from shards.text import Json

if TYPE_CHECKING:
    from aggregator.drain.run_folder import RunFolder
    from aggregator.live.lane import Lane
    from aggregator.store.ledger import Ledger
    from shards.pool.preloaded import Preloaded

T = TypeVar("T")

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
        import multiprocessing.util  # noqa: F401

        from aggregator.api.index import Index
        from aggregator.counting.units import SETUP, CacheUse
        from aggregator.drain import run_folder
        from aggregator.live import lane
        from aggregator.live.snapshot import Running
        from aggregator.report import build
        from aggregator.store import about
        from aggregator.store.roster import Session
        from shards.pool.preloaded import Preloaded

        chosen = chosen_options({**options, "tokenizer": tokenizer}, config)
        self._live = build.checked(chosen)["live"]
        if self._live == "thread" and unpatched.has_green_threads():
            self._live = "shard"  # greenlets all share one thread, so none can spare the GIL

        def prepare() -> RunFolder:
            prepared = run_folder.create(Path(run_dir).expanduser() if run_dir else None, chosen)
            prepared.counter().warm()
            prepared.embedded = True
            return prepared

        self._folder = lane.load_pinned(prepare, chosen.get("cpus")) if self._live == "thread" else prepare()
        self.run_dir = self._folder.run
        self._scratch = self._folder.scratch
        self._lock = unpatched.original("_thread", "RLock")()
        self._closed = self._stuck = False
        self._missed: int | None = None  # in a forked child: the requests from before it could become a writer
        self._strays = Strays()
        self._session = Session(self.run_dir, about.recorded(self._folder.settings))
        self._lane: Lane | None = None
        self._recorder: Recorder | None = None
        self._last: Recorder | None = None  # outlasts `close`
        self._written: list[str] = []
        self._family: set[str] = set()  # with the writers of this process's children
        self._running = Running(self._folder.settings)
        self._cache = CacheUse()
        self._index = Index([self._folder.part(self._written)])
        # A drain takes one of each for as long as it runs.
        self._ledgers: list[Ledger] = []
        self._preloaded: list[Preloaded] = []
        _aggregators.add(self)
        given = self._folder.settings
        if given["shards"] and given["drain_on_exit"] and not given["dask"]:
            self._preloaded.append(Preloaded(shard_blocks(given), SETUP, self._folder.job))
        process_hooks.on_terminate(_terminate)
        try:
            self._begin()
        except OSError as error:
            raise CannotWrite(f"cannot write to {self.run_dir} ({describe(error)}); choose another") from None
        if self._lane:
            self._lane.wait_until_loaded()

    def _begin(self) -> Recorder:
        """Become a writer: at the start, and again in a forked child, which may not share its parent's files."""
        from aggregator.live.lane import Lane

        with self._lock, process_hooks.uninterrupted():  # or SIGTERM would leave a journal that nobody can close
            if not self._recorder:
                keep_text = self._folder.manifest.keep_text
                durable = not self._scratch
                recorder = Recorder(self.run_dir, keep_text, durable, self._session, self._strays, self._missed)
                self._written[:] = [recorder.name]
                self._recorder = self._last = recorder
                self._forget_exit = process_hooks.at_exit(self._seal)
                if self._live != "off":
                    self._lane = Lane(self._folder, recorder.name, self._running, self._cache, self._live == "shard")
            return self._recorder

    def _begin_in_child(self) -> Recorder | None:
        if self._closed:
            raise RuntimeError("the Aggregator is closed")
        try:
            return self._begin()
        except (OSError, RuntimeError) as error:  # the second is for a thread that cannot start
            if not (self._missed or self._recorder):
                log.warning("requests are being dropped: cannot write to %s (%s)", self.run_dir, describe(error))
            self._missed = (self._missed or 0) + 1
            self._strays.set(0 if self._recorder else self._missed)
            return self._recorder
        finally:
            if self._closed:  # by a signal handler, which found no journal to close yet
                self._seal()

    def request(
        self,
        body: Mapping[str, Any] | bytes | str,
        id: object = None,
        tags: Mapping[str, Any] | None = None,
        scheduled_ns: int | None = None,
        t_ns: int | None = None,
    ) -> Request:
        """Start a request. `body` is what is sent, and is copied at once. `scheduled_ns` is when it was due."""
        try:
            return begin(self._recorder or self._begin_in_child(), body, id, tags, scheduled_ns, t_ns)
        except RuntimeError:
            if threads.ending:  # a signal closed the journal, and this thread is to end with the process
                unpatched.sleep(PATIENCE_S)
            raise

    def snapshot(self) -> Json:
        """Return running figures and the backlog. It reads no file and waits for nothing."""
        last = self._last
        figures = self._running.figures
        missed = self._missed or 0
        opened, ended, dropped = (len(last.open), last.ended, last.dropped) if last else (0, missed, missed)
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
        """Count every request that has ended here or in a child process, and report. Open requests stay open.

        If `timeout` seconds pass first, the report is incomplete, and the next drain goes on from there.
        """
        return threads.sheltered(lambda interrupted: self._drain(timeout, interrupted))

    async def adrain(self, timeout: float | None = None) -> Report:
        """As `drain`, without holding up the event loop."""
        return await threads.awaited(lambda interrupted: self._drain(timeout, interrupted, True))

    def _drain(self, timeout: float | None, interrupted: Callable[[], bool], shared: bool = False) -> Report:
        from aggregator.report import build
        from aggregator.report.integrity import Own

        trouble = self._count(timeout, interrupted, shared)
        if interrupted():
            raise InterruptedError  # nobody waits for the report
        last = self._last
        folder = self._folder
        # After a flush, what is queued has ended since the drain began.
        queued = last.queued if last and self._stuck else 0
        own = Own(last.name, len(last.open), last.dropped, queued, last.written) if last else Own()
        order = build.Order([folder.part(list(self._family))], folder.settings, trouble, own, of_new_test=True)
        try:
            order = order.pinned()
            return Report._of(build.in_a_shard_if_large(order), order, folder)
        except OSError as error:
            raise BadRun(f"cannot read {self.run_dir} ({describe(error)}); drain again later") from None

    def _count(self, timeout: float | None, interrupted: Callable[[], bool], shared: bool = False) -> str | None:
        """Return why rows cannot be stored, if they cannot. `shared` says that the runner goes on meanwhile."""
        from aggregator.drain.backlog import Drain
        from aggregator.live.lane import Throttle

        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def stop() -> bool:
            return time.monotonic() >= deadline or interrupted()

        recorder = self._last
        self._stuck = False
        # Even a deadline that has passed leaves a sound disk the time to take what has ended.
        since = time.monotonic()
        written = recorder and recorder.written
        while recorder and not (self._stuck or recorder.flush(0.05)):
            waited = time.monotonic() - since
            self._stuck = (stop() and waited > 1) or (recorder.written == written and waited > PATIENCE_S)
        # While the runner is at work, share the GIL as the lane does.
        throttle = Throttle(1.0, stop) if shared or (recorder and recorder.open) else None
        preloaded = _taken(self._preloaded)
        lane = self._lane
        drain = Drain(self._folder, self._family, throttle, preloaded, cache=self._cache, ledger=_taken(self._ledgers))
        if lane:
            lane.hurry(True)
        try:
            self._family.update(self._written, self._session.children())
            drain.run(stop, watch=lambda ledger: self._running.update(ledger, self._written))
            self._ledgers.append(drain.ledger)
        except OSError as error:
            return describe(error)
        finally:
            if lane:
                lane.hurry(False)
            if preloaded and preloaded.ready:
                self._preloaded.append(preloaded)
            if self._closed:
                self._dismiss()
        return drain.trouble

    def get(self, id: object) -> Row:
        """Return the row of the last request with this id to have ended, counted now if need be. Raises KeyError."""

        def find(interrupted: Callable[[], bool]) -> Row:
            last = self._last
            if last and self._index.size < last.written + last.queued:
                self._count(None, interrupted)
                self._index.refresh()
            return self._index.find(id)

        try:
            return threads.sheltered(find)
        except OSError as error:
            raise BadRun(f"cannot read {self.run_dir} ({describe(error)}); try again later") from None

    def _dismiss(self) -> None:
        if preloaded := _taken(self._preloaded):
            preloaded.dismiss()

    def _seal(self) -> bool:
        """Tell whether a drain is due."""
        with self._lock:
            was_recording = self._recorder is not None
            self._closed = True
            self._recorder = None
        if self._last:
            try:
                self._last.close()
            except SystemExit:  # from a signal handler
                self._last.close()
                raise
            if self._lane:
                self._lane.stop()
            self._forget_exit()
        _restore_signals()
        return was_recording and self._folder.settings["drain_on_exit"]

    def close(self) -> None:
        """Mark open requests unfinished, close the journal and, unless `drain_on_exit=False`, drain.

        It never raises, and may be called from a signal handler.
        """
        if self._seal():
            threads.sheltered(self._count_last)

    def _count_last(self, interrupted: Callable[[], bool], shared: bool = False) -> None:
        try:
            trouble = self._count(None, interrupted, shared)
        except (SetupError, OSError, MemoryError) as error:
            trouble = describe(error)
        if trouble:
            log.warning("rows cannot be stored (%s); later, run: tokenlane drain %s", trouble, self.run_dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._seal()  # Ctrl-C means now. The journal is whole, and a drain can follow.
            self._dismiss()
        else:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        import asyncio

        def close(interrupted: Callable[[], bool]) -> None:
            # Under asyncio, Ctrl-C comes as a cancellation.
            if self._seal() and kind not in (KeyboardInterrupt, asyncio.CancelledError):
                self._count_last(interrupted, True)
            self._dismiss()

        await threads.awaited(close)
        _restore_signals()

    def _forked(self) -> None:
        from aggregator.live.snapshot import Running

        if self._recorder:
            self._recorder.disown()
            self._forget_exit()
        self._lock = unpatched.original("_thread", "RLock")()
        self._running = Running(self._folder.settings)
        self._recorder = self._last = self._lane = None
        self._missed = 0
        self._ledgers = []
        self._preloaded = []
        self._strays.forked()
        self._written.clear()
        self._family.clear()
        self._index.reset()


def _taken(spares: list[T]) -> T | None:
    with suppress(IndexError):
        return spares.pop()
    return None


_aggregators: weakref.WeakSet[Aggregator] = weakref.WeakSet()


def _restore_signals() -> None:
    if all(aggregator._closed and not aggregator._scratch for aggregator in list(_aggregators)):
        process_hooks.restore_signals()


def _close_journals() -> None:
    for aggregator in list(_aggregators):
        if aggregator._last:
            aggregator._last.close()


def _terminate() -> None:
    """Do, at once, what a normal exit would."""
    _close_journals()
    for aggregator in list(_aggregators):
        if aggregator._scratch:
            if aggregator._lane:
                aggregator._lane.stop()
            aggregator._scratch.remove()


def _after_fork() -> None:
    for aggregator in _aggregators:
        aggregator._forked()
    if any(not aggregator._closed for aggregator in _aggregators):
        process_hooks.on_terminate(_terminate)


os.register_at_fork(after_in_child=_after_fork)
process_hooks.after_finalizers(_close_journals)
