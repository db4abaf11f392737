"""Reads a GGUF model from its headers. `gguf` finds its files."""
