"""QuantTensor, and the functions that multiply by one."""
