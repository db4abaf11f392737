"""`rm` and `prune`: what is on disk, what refers to it, and deleting what nothing does."""
