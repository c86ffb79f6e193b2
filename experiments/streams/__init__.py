"""Randomly drawn streams, networks and optimizers, on which a method without settings is scored."""
