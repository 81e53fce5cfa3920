"""`python -m tests.trainers COUNT [FIRST_SEED]`: many generated trainers, and those that fail."""

import sys
import time

from tests.trainers.rig import in_memory
from tests.trainers.trial import trial

count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
started, instants, failures = time.process_time(), 0, 0
with in_memory():
    for seed in range(first, first + count):
        try:
            instants += trial(seed)
        except Exception as error:
            failures += 1
            print(f"{seed}: {type(error).__name__}: {error}\n", flush=True)
seconds = time.process_time() - started
print(f"{count:,} trainers, {instants:,} kills, {failures:,} failed, {seconds:.0f} s of CPU")
sys.exit(failures > 0)
