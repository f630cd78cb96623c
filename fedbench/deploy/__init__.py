"""Runs on real machines, through Flower's SuperLink and SuperNodes."""
