"""What `inspect` finds and `report` draws."""
