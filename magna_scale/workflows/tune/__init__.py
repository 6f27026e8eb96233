"""Searching for better settings on validation, with Optuna."""
