"""What the files of each kind of job mean. Layouts and writers share these rules."""
