"""One program, divided among its modules: FLOPs, IR, dataflow graph and memory."""
