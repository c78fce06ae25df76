"""One decoder for every family, and what sets the families apart."""
