"""Turns plans into other tools' configuration: a module per target."""
