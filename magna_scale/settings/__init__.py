"""The keys of a config, their roles, and how their values are resolved."""
