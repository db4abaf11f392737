from pathlib import Path

PROFILES = Path(__file__).with_name("profiles")
