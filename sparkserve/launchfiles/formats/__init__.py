"""A reader for each format of launch file."""
