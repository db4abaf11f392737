"""Decides which model is loaded when: events and a time in, effects out. It has no I/O, clock or thread."""
