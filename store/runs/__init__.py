"""What the files of each kind of job mean. The agent's layouts and the writers share these rules."""
