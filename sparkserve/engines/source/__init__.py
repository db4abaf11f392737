"""Reads Python source as syntax trees, for the extractors. Nothing here imports or runs an engine."""
