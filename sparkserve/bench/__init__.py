"""Measures servers, compares models and tunes settings."""
