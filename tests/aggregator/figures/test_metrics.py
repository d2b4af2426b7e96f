import msgspec
import pytest

from aggregator.figures.metrics import METRICS, Metric


@pytest.mark.parametrize("field", msgspec.structs.fields(Metric)[1:3], ids=lambda field: field.name)
def test_each_metric_has_a_known_unit_and_direction(field):
    """mypy does not look inside `Annotated`, where the metrics are written."""
    values = [getattr(metric, field.name) for metric in METRICS.values()]
    assert msgspec.convert(values, list[field.type]) == values
