"""GGML's formats: each file is named for one, and holds its DESCRIPTION.

Their layouts and tables are those of ggml (github.com/ggml-org/ggml).
"""
