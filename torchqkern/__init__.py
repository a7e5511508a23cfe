"""llama.cpp-class quantized inference inside PyTorch."""
