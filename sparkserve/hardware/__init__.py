"""Makes a Machine from NVML and host memory, a named profile, or a saved description."""
