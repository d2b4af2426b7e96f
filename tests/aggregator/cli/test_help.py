import re

from tests.support import tokenlane


def test_help_groups_its_flags_by_topic():
    parts = re.split(r"^(\w[\w ]*):\n", tokenlane("report", "--help").stdout, flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    for title, flag in {"Counting tokens": "--server", "Limits and gates": "--slo", "Output": "--html"}.items():
        assert [name for name, text in sections.items() if re.search(f"^  {flag} ", text, re.M)] == [title]
    assert "list[str]" not in sections["Arguments"]
