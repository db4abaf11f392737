"""All that sparkserve keeps for the user. Every format has a version, and every write is atomic."""
