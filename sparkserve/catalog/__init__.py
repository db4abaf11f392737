"""Loads profiles, templates and plug-ins: the shipped ones, then the user's."""
