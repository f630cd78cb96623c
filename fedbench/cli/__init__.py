"""The `fedbench` command."""
