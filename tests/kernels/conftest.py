import os

# An interpreted warpgroup blocks one of XLA's CPU threads while it waits at a barrier. With a thread per core, two
# cores deadlock. XLA reads this when its CPU client starts.
os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 1)))
