"""What the tests share: small checkpoints, a stand-in engine and a Hub on loopback."""
