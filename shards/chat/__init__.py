"""Chat bodies in, text out, as a server renders them."""
