import itertools

import pytest

from tests.support import write_lines
from tokenlane import open_run


@pytest.fixture
def run_of(tiny, tmp_path):
    """Open records as a run."""
    numbers = itertools.count()

    def opened(records, **options):
        path = write_lines(tmp_path / f"requests{next(numbers)}.jsonl", records)
        return open_run(path, **{"tokenizer": tiny, "shards": 0} | options)

    return opened


@pytest.fixture
def report_of(run_of):
    return lambda records, **options: run_of(records).report(**options).to_dict()
