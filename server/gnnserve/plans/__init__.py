"""The three ways to compute outputs, and where their arrays are kept."""
