"""llama.cpp's server."""

from shards.chat.servers.default import Rules


class LlamaCpp(Rules):
    name = "llama.cpp"
