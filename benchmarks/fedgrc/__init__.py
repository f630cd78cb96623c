"""The studies behind FedGRC's design. They run from the root of a clone."""
