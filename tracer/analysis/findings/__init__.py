"""The rules that turn totals into findings, each with its evidence and advice."""
