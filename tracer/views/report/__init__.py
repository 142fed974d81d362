"""A report for people: on a terminal, and as a page. Both print the tables of `sections`."""
