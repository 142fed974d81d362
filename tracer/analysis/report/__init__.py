"""The report's result types, and the code that builds them from the totals."""
