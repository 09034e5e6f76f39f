"""What a site is once it has time axes and dead entries, and how a trace shows it."""
