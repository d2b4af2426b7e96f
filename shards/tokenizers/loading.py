"""The ways in which servers differ when they load the same folder."""

from typing import Literal

import msgspec


class Loading(msgspec.Struct, frozen=True):
    """The defaults load the published file as it is."""

    auto_tokenizer: bool = False  # through transformers, whose class for a model may rebuild the file's pipeline
    repairs: bool = False  # then put back the file's normalizer and pre-tokenizer, and the BOS of older versions
    # When mistral-common is used: only if there is no tokenizer.json, or also beside Mistral's own weight files.
    mistral: Literal["alone", "with_weights"] = "alone"


AS_PUBLISHED = Loading()
