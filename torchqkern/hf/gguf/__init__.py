"""From a GGUF file to a transformers model and tokenizer. This needs the `gguf` package."""
