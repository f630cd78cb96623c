"""From raw data to a prepared federation: source readers, partitioners, the stored format."""
