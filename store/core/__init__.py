"""The store's directory, and objects going in and out of it. It knows no ref."""
