"""Readers, tokenizers, token shards and packing. Does not import torch."""
