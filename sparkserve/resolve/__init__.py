"""Goes from a name and options to the facts, and from the facts to a Plan."""
