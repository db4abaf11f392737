"""Makes a quantized build of a model. We choose what is converted, and llm-compressor does the arithmetic."""
