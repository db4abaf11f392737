"""What the owner keeps: `list`, `add`, `rm`, `pin`, `pull`, `outdated`, `prune` and engine upgrades."""
