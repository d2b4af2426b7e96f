"""Which CPUs this process may use, and how they divide into blocks, one for each shard."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, groupby, islice
from pathlib import Path

import msgspec
import psutil

from shards.errors import BadOption, SetupError

Cpus = str | Sequence[int] | None  # as the user named them


class Core(msgspec.Struct, frozen=True, order=True):
    node: int
    cpus: tuple[int, ...]  # its SMT siblings, as far as they are allowed


class Block(msgspec.Struct, frozen=True):
    cpus: tuple[int, ...]
    threads: int  # one for each physical core


def parse_cpus(text: str) -> list[int]:
    """Read a list in the kernel's form: `0-3,8` is [0, 1, 2, 3, 8]."""
    cpus: set[int] = set()
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part)
        span = ends and range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        if not span:
            raise BadOption(f"bad CPU list {text!r}; write it like 0-3,8")
        cpus.update(span)
    return sorted(cpus)


def allowed() -> list[int]:
    process = psutil.Process()
    return sorted(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else list(range(os.cpu_count() or 1))


def pin(cpus: Iterable[int], task: int | None = None) -> None:
    """Pin this process, or one thread by its native id. Only Linux can."""
    if psutil.LINUX:
        psutil.Process(task).cpu_affinity(list(cpus))


def reachable() -> list[int]:
    """Return the CPUs that this process's cgroup allows, though it may have been pinned to fewer."""

    def widen() -> list[int]:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))  # of this thread alone
            return sorted(os.sched_getaffinity(0))
        return allowed()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(widen).result()


def topology(cpus: Iterable[int], root: Path = Path("/")) -> list[Core]:
    """Group CPUs into physical cores, ordered by NUMA node."""
    wanted = set(cpus)
    cores = set()
    for cpu in wanted:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = [cpu]
        with suppress(OSError, SetupError):
            siblings = parse_cpus((folder / "topology/thread_siblings_list").read_text())
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        cores.add(Core(node, tuple(sibling for sibling in siblings if sibling in wanted)))
    return sorted(cores)


def quota(root: Path = Path("/")) -> int | None:
    """Return the whole cores that this process's cgroup and its parents allow, or None without a limit."""
    limits = []
    for folder in _cgroups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                share, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if share > 0:
                    limits.append(max(1, share // period))
    return min(limits, default=None)


def _cgroups(root: Path) -> Iterator[Path]:
    mount = root / "sys/fs/cgroup"
    yield mount
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = controllers.split(",")
            group = Path(path.lstrip("/"))
            if not controllers or "cpu" in names:
                # CentOS 7 lists `cpuacct,cpu`, and mounts it as `cpu,cpuacct`.
                for folder in {controllers, ",".join(sorted(names))}:
                    yield from (mount / folder / level for level in (group, *group.parents))


def divide(cores: list[Core], size: int, limit: int | None, shards: int | None) -> list[Block]:
    """Make blocks of `size` cores, none across NUMA nodes, of at most `limit` cores in all.

    `shards` overrides the limit. More shards than blocks share them.
    """
    if shards is None and limit:
        size = min(size, limit)
        shards = min(len(divide(cores, size, None, None)), limit // size)
    blocks = []
    for _, members in groupby(cores, lambda core: core.node):
        while group := list(islice(members, size)):
            blocks.append(Block(tuple(sorted(cpu for core in group for cpu in core.cpus)), len(group)))
    blocks.sort(key=lambda block: -block.threads)
    return blocks if shards is None else list(islice(cycle(blocks), shards))


def usable(cpus: Cpus) -> list[int]:
    """Return the CPUs that the user named, else the affinity mask."""
    if cpus is None:
        return allowed()
    named = parse_cpus(cpus) if isinstance(cpus, str) else sorted(cpus)
    # A runner that pinned itself may still give its shards other CPUs, so the mask is no bound here.
    present = {*allowed(), *range(os.cpu_count() or 1)}
    if not named or not present.issuperset(named):
        raise BadOption(f"cpus {cpus!r} names a CPU that this machine lacks; it has 0-{max(present)}")
    return named


def blocks(cpus: Cpus, size: int, shards: int | None) -> list[Block]:
    return divide(topology(usable(cpus)), size, quota() if cpus is None else None, shards)
