"""The page in a browser: its own files, and the routes that are there for it."""
