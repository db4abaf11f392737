"""What stands behind a name at the gateway: one protocol, and a module for each kind of entry."""
