"""Looking inside tensor files, plain or packed, without torch and without running a pickle."""
