"""Users' tables, as Parquet or text, read a batch at a time. It needs no torch."""
