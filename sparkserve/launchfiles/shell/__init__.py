"""Finds an engine's command behind scripts, containers and other wrappers. Nothing is ever run."""
