"""The ways in which servers differ when they load the same folder."""

import msgspec


class Loading(msgspec.Struct, frozen=True):
    """The defaults load the published file as it is."""

    auto_tokenizer: bool = False  # through transformers, whose class for a model may rebuild the file's pipeline
    repairs: bool = False  # then put back the file's normalizer and pre-tokenizer, and the BOS of older versions
    # Mistral's own file goes before a tokenizer.json if Mistral's own weight files are there too.
    mistral_beside_weights: bool = False


AS_PUBLISHED = Loading()
