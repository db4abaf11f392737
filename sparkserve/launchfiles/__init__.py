"""Reads other tools' launch files, for `check` and `import`. Nothing in them is ever run."""
