"""`pack`: turning stored files into their compressed form."""
