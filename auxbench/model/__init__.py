"""Networks, methods, training and evaluation: the only package that imports torch."""

import os

# Both variables must be set before torch is imported.
# Every large tensor is a new allocation, and transparent huge pages make those much faster.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# With the default spin count, idle OpenMP threads busy-wait long enough to double the step time on a loaded machine.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
