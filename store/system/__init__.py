"""What any careful program needs: durable writes, locks, clocks, progress and threads."""
