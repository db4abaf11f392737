"""Reads a GGUF model from its headers."""
