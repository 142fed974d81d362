"""Readers of text that other programs wrote."""
