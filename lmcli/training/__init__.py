"""The training loop, optimizers, schedules and checkpoints. Knows no task by name."""
