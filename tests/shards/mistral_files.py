"""The tokenizer files that come with mistral-common, which tests can use without ../shared."""

from importlib.metadata import distribution

_NAMES = {
    "v1": "tokenizer.model.v1",
    "v2": "mistral_instruct_tokenizer_240216.model.v2",
    "v3": "mistral_instruct_tokenizer_240323.model.v3",
    "v7": "mistral_instruct_tokenizer_241114.model.v7m1",
    "tekken": "tekken_240718.json",
}


def mistral_file(version):
    return distribution("mistral-common").locate_file(f"mistral_common/data/{_NAMES[version]}")
