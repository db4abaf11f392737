"""One server over several machines. This one is the first node, and reaches the others by ssh."""
