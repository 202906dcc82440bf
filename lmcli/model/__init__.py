"""The transformer, its heads, generation and model folders."""
