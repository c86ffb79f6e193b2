"""Passes over data that estimate input covariances and the EKFAC approximation of the Fisher matrix."""
