"""Recording: module scopes, the profiler session, inspection and the memory profiler."""

import os

# Frames of files in here are ours, and never the source line of a module or an op.
FOLDER = os.path.dirname(__file__) + os.sep
