"""Two scripts that keep other sites' pages from an engine with no key: one before it, and one inside it."""
