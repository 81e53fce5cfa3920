"""Runs the script in its arguments unchanged, but freezes it in the middle of its third save.

A save is caught as it opens the file that ends it, so a test can kill it at just that point.
"""

import runpy
import sys
import threading

LAST_FILES = ("trainer_state.json", ".metadata.tmp")
saves = 0


def stall(event, arguments):
    global saves
    if event == "open" and str(arguments[0]).endswith(LAST_FILES) and "w" in str(arguments[1]):
        saves += 1
        if saves == 3:
            print("stalled in a save", flush=True)
            threading.Event().wait()


sys.addaudithook(stall)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
