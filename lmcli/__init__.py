"""From a text file to a working BERT or GPT."""

__version__ = "0.1.0"
