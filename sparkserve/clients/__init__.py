"""What talks to a model for the user: coding agents and the chat."""
