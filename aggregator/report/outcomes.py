"""How requests ended: finish reasons, and errors by kind."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.figures.audit import EXAMPLES
from aggregator.model.codes import Code
from aggregator.report.results import Errors
from aggregator.report.row_set import RowSet
from aggregator.store.columns import Mask, equals, numbers

_KINDS = 20
_GIST_LENGTH = 80
_OTHER = "other"
# A status, an exception's name or an API's error type, which leads the text.
_NAMED = r"^(?P<kind>HTTP \d{3}|[\w.]{0,60}(?:Error|Exception|Timeout|_error))(?:[:(]|$)"
# Other programs' errors come as text alone. These only sort them for a reader, and decide no figure.
_PHRASES = {"timeout": "time[d ]*out", "connection": "connect"}


def commonest(column: pa.ChunkedArray) -> list[tuple[str, int]]:
    counted = pc.value_counts(column.drop_null())
    order = pc.sort_indices(counted, [("counts", "descending"), ("values", "ascending")])
    return [(row["values"], row["counts"]) for row in counted.take(order[:_KINDS]).to_pylist()]


def _kinds(failed: pa.Table, text: pa.ChunkedArray) -> pa.ChunkedArray:
    """A kind quotes nothing of the server's, whose errors may repeat a prompt."""
    status = pc.binary_join_element_wise("HTTP", failed["http_status"].cast(pa.string()), " ")
    return pc.coalesce(
        pc.if_else(equals(failed, "error_code", Code.STREAM_CUT), "stream cut short", None),
        pc.if_else(numbers(failed, "http_status") >= 400, status, None),
        pc.struct_field(pc.extract_regex(text, _NAMED), "kind"),
        *(
            pc.if_else(pc.match_substring_regex(text, pattern, ignore_case=True), kind, None)
            for kind, pattern in _PHRASES.items()
        ),
        _OTHER,
    )


def errors(table: pa.Table) -> list[Errors]:
    """Errors of no known kind are told apart by their text, without the numbers and ids that vary."""
    failed = table.select(["id", "error", "error_code", "http_status"]).filter(equals(table, "status", "failed"))
    if not failed:
        return []
    text = pc.fill_null(failed["error"], "no cause given")
    kinds = _kinds(failed, text)
    gist = pc.if_else(pc.equal(kinds, _OTHER), pc.utf8_slice_codeunits(text, 0, _GIST_LENGTH), "")
    keys = pc.binary_join_element_wise(kinds, pc.replace_substring_regex(gist, r"[\w-]*\d[\w.-]*", "0"), " ")
    ranks = pc.index_in(keys, pa.array([key for key, _ in commonest(keys)])).fill_null(_KINDS).to_numpy()
    found = []
    for rank in np.unique(ranks):
        at = np.flatnonzero(ranks == rank)
        kind = kinds[at[0]].as_py() if rank < _KINDS else _OTHER
        found.append(Errors(kind, len(at), text[at[0]].as_py(), failed["id"].take(at[:EXAMPLES]).to_pylist()))
    return found


def cut_by_the_end(rows: RowSet) -> Mask:
    """Mark the requests of one test that are unfinished because it ended: none started after them."""
    last_start: int = rows.starts[rows.placed].max(initial=rows.origin)
    unfinished = equals(rows.table, "status", "unfinished") & rows.placed
    return unfinished & (rows.ends >= last_start)
