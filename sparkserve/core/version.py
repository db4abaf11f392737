"""The version of sparkserve, in a module that any layer may import."""

__version__ = "0.4.0"
