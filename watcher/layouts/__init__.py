"""A layout for each producer, and the order in which they claim a directory's files.

`protocol` says what a layout is, `view` what it is given, and `findings` what it returns.
"""
