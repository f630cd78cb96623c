"""The one local training loop, and feature extraction."""
