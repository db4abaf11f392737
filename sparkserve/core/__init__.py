"""Frozen types, protocols, errors and units. Nothing here touches the outside world."""
