"""Divides one machine among models, for `--together`, the gateway and llama-swap."""
