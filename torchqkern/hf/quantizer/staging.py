from torchqkern.nn._staging import staged  # noqa: F401
