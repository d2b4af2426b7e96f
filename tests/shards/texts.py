"""Texts with many seams, and many places that only look like one."""

WORDS = ["the", "of", "tokens", "Latency", "HTTPServer", "it's", "WE'LL", "1", "2024", "3.14"]
WORDS += ["naïve", "e\u0301", "\u0958", "\u212b", "модель", "吞吐量", "です", "한국어", "١٢", "²", "👩"]
BETWEEN = ["  ", "\n\n", " \n", "\r\n", *"\n\t，。.'/_\u0301\u3000\x1c▁", *" " * 20]
DOUBTED = "ſ\u180e"  # a library leaves a text that has one of these to the reference


def mixed(rng, pieces, extra=()):
    return "".join(rng.choices([*WORDS, *BETWEEN, *extra], k=pieces))


def cut(text, pattern):
    ends = [seam.end() for seam in pattern.finditer(text)]
    return [text[start:stop] for start, stop in zip([0, *ends], [*ends, None], strict=True)]
