"""What people read: the lines of `tail`, the table of `top`, and the report."""
