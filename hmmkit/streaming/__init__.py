"""Data that arrive over time, or that are too large for one machine's memory."""
