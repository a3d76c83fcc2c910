"""What capture writes into a trace and processing reads back. It is kept for ever."""
