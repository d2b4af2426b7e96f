"""`tokenlane inspect`"""

import json

from tests.models import model
from tests.shards.folders import variant
from tests.support import tokenlane
from tokenlane import TokenCounter


def test_the_facts_are_the_counters(tiny):
    facts, loaded = json.loads(tokenlane("inspect", tiny, "--json").stdout), TokenCounter(tiny)
    assert (facts["family"], facts["digest"], facts["backend"]) == ("tokenizer.json", loaded.digest, "native")
    assert facts["vocabulary"] == {"tokens": len(loaded.inventory()), "special": 2}
    assert facts["template"] == 'Jinja (default); a chat of "Hi" is 9 tokens'
    assert [verdict.partition(":")[0] for verdict in facts["backends"].values()] == ["usable"] * 4


def test_each_refusal_has_its_reason():
    text = tokenlane("inspect", model("bert")).stdout
    assert "30,522 tokens, 5 of them special" in text
    assert "has no default chat template" in text
    assert text.count("not usable: it cannot load this model (") == 3 and "it is not a plain BPE" in text


def test_the_digest_and_the_name_are_printed_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    folder = variant(tmp_path / "[bold]model")
    text = tokenlane("inspect", folder).stdout
    assert TokenCounter(folder).digest in text
    assert str(folder) in text


def test_a_damaged_tokenizer_is_one_line(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    (line,) = tokenlane("inspect", tmp_path, status=2).stderr.splitlines()
    assert "not a whole JSON object" in line
