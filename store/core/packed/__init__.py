"""Reading the compressed form: a recipe for each file, and pieces that files share."""
