"""The families that read in both directions."""
