"""The parts of seq2seq: from a record to the tokens that a model reads and those that it writes."""
