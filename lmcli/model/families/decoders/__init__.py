"""The families that read from left to right."""
