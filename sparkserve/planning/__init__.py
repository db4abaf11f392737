"""Chooses settings and judges them. No disk, network, clock or process: only `core` and the Engine protocol."""
