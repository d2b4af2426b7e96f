"""The texts on which a fast engine must agree with the reference before it may count."""

import random

from shards.tokenizers.vocabulary import Vocabulary

SPACES = " \t\n\r\x0b\x0c\x1c\x1d\x1e\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
ALPHABETS = {
    "case folding": [*"''''sStTrReEvVmMlLdDiIkK \u017f\u212a\u0130\u0131ß\u1e9e\u01c5\u02b0\ufb06\u2019", "it", "LL"],
    "whitespace": [*SPACES, *"    \n\n\raB1./中"],
    "normalization": [
        *"eaAo \u0301\u0323\u0308\u0345\u0340\u0958\u093c\u212b",
        *"\u1100\u1161\u11a8\uac00\u3099か\ufb01<=\u0338",
    ],
    "ascii": [*"     \n\n\n.,(_=/aabB12", "the", "    ", "\n    ", "self", "2026"],
    "digits": [*"0123456789 .,-a\n٠١٢०१²½Ⅷ〇一𝟘１"],
    "scripts": [*"aZ é中文々〆あアー한яЯשاก\u0e31न\u093f👩\u200d\ufe0f🇫🇷，。▁Ġ\x00\ufffd'/_$"],
}
_FIXED = [
    "",
    " ",
    "Hello, world! It's 12345.678, and THEY'LL say we'd've camelCased HTTPServer.",
    "  lead,   inner\t\truns \n\n\n  and a tail  \r\n",
    "def f(x):\n    return x[0] ** 2  # a/b\n//\n\n",
    "naïve cafe\u0301 Straße \u212b \ufb01 модель ελληνικά",
    "吞吐量，トークン。한국어 ภาษาไทย हिन्दी العربية ١٢٣٤",
    "👩\u200d💻 \ufffd \x00\x1c\x7f\x85\xa0\u2028\u3000 x",
    "a" * 300 + " " * 300 + "=" * 300 + "7" * 300,
]
_WORDS = [*"'''    \n\n\t.,-=/_(1sStmdAé中я", "20", "345", "Se", "Th", "re", "RE", "ve", "Mo", "ll", "LL", "Do", "it"]


def texts(vocabulary: Vocabulary) -> list[str]:
    # A wrong split shows only where the vocabulary has a token across it, so a few chosen texts are not enough.
    rng = random.Random(0)
    mixes = ["".join(rng.choices(pieces, k=24)) for pieces in [_WORDS] * 5 + [*ALPHABETS.values()] for _ in range(12)]
    controls = list(vocabulary.controls)
    names = controls[:12] + controls[-12:] + vocabulary.one_of_each_kind()
    return _FIXED + mixes + [f"a{name} b {name}\n{name}{name}c  {name}  d" for name in names]
