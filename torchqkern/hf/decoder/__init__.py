"""The fused forward pass of a decoder layer."""
