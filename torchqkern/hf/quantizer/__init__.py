"""The transformers quantizer: quantizing while loading, saving and reloading."""
