"""Content in, counts out.

>>> from shards import TokenCounter
>>> TokenCounter("openai-community/gpt2").count(["Hello world"])
[2]
"""

from shards.counter import TokenCounter
from shards.errors import SetupError, TokenError
from shards.inputs import Control, Noted

__all__ = ["Control", "Noted", "SetupError", "TokenCounter", "TokenError"]
