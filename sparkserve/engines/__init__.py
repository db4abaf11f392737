"""A package per engine, and the code that finds, probes and installs them."""
