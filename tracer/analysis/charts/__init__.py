"""The numbers behind the charts of a report's page. Drawing them is left to the views."""
