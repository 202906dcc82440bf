"""Batched and streaming model runs."""
