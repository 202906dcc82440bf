"""One file for each task: records to tokens, loss, predictions and metrics."""
