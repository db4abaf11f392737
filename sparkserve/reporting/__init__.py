"""What is reported of a plan: its fields in `--json` and the Python API, and the speed to expect."""
