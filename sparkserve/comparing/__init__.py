"""Compares models for this machine: several side by side, or the quantized builds of one."""
