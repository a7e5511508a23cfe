"""GGML's formats: each file is named for one, and holds its DESCRIPTION.

Their layouts, tables and codebooks are those of ggml (github.com/ggml-org/ggml), where Iwan
Kawrakow made the codebooks.
"""
