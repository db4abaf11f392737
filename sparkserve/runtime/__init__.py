"""Starts an engine, watches it, and stops it without leaving anything behind."""
