"""This package reads users' Parquet and text tables a batch at a time, without needing torch."""
