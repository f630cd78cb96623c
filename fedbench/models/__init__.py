"""Backbone + head models, and their exact fast forms."""
