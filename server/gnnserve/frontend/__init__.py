"""This package holds the service that answers calls, and the protocols that lead to it."""
