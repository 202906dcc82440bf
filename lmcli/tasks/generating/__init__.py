"""What the tasks that write text share."""
