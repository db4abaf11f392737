"""One module per command. Each has a click command called `command`."""
