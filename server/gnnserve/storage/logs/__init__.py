"""This package keeps the update log: in SQLite for one server, or in PostgreSQL for replicas."""
