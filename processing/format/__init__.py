"""What capture writes into a trace and processing reads back. Every later release must read it."""
