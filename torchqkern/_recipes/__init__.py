"""Quantizing a whole model well: mixes, importance, and `quantize_`, which uses both."""
