"""A run's outputs: its directory, saved model, report and checked expectations."""
