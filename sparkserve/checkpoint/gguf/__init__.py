"""GGUF, the format of llama.cpp: what its files are called, and what their headers hold."""
