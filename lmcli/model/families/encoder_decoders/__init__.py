"""The families with two stacks."""
