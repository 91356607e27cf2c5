"""From data to a chosen and checked model: thin layers on the fitting and inference calls."""
