"""The starter data."""
