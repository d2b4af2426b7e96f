"""What a test was. Each writer keeps its own account, so it outlasts a merge and a recount."""

import datetime
from collections.abc import Iterable

from msgspec import Struct

from aggregator.model.options import AboutOptions, meta
from aggregator.model.record import as_text
from aggregator.store.capture import as_tags


class About(Struct, frozen=True):
    title: str | None = None
    meta: dict[str, str] = {}
    date: datetime.date | None = None
    """The day on which the test began."""
    server: str | None = None
    """The address that a proxy sent the requests to."""

    def under(self, options: AboutOptions) -> "About":
        """Put what the user says now before what was kept."""
        title = as_text(options["title"]) if options["title"] else self.title
        return About(title, self.meta | as_tags(meta(options)), self.date, self.server)


def recorded(options: AboutOptions, server: str | None = None) -> About:
    """Describe a test that begins now."""
    return About(date=datetime.date.today(), server=server).under(options)


def _distinct(values: Iterable[str | None]) -> str:
    return " / ".join(sorted(set(filter(None, values))))


def merged(each: list[About]) -> About:
    """Where writers differ, list each value."""
    return About(
        _distinct(it.title for it in each) or None,
        {name: _distinct(it.meta.get(name) for it in each) for about in each for name in about.meta},
        min((it.date for it in each if it.date), default=None),
        _distinct(it.server for it in each) or None,
    )
