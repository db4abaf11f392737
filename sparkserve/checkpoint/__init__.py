"""Makes a Checkpoint from a folder, the Hub cache or remote headers; downloads, verifies and compares them."""
