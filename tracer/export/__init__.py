"""Batches in the formats of other tools. Each module is imported only when it is used."""
