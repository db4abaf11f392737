"""What models and engines take on disk, what refers to them, and deleting what nothing does."""
