"""Exact rewrites that make convolutional models faster on small images."""
