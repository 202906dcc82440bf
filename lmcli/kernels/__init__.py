"""Attention and the other hot operations."""
