"""The folds: each takes tables of records and keeps bounded totals for the report."""
