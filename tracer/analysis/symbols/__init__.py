"""Naming addresses: the mapping that holds one, and its function and source line."""
