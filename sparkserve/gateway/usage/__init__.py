"""Measures each request, stores its row, and keeps the figures that the status and the metrics show."""
