"""The service that answers calls, and the protocols that lead to it."""
