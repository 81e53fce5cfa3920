"""The part of Piton that runs inside a trainer.

It is copied into images that lack Piton, as the package `piton_hook`. So it uses relative imports
and the standard library alone, and runs on Python 3.9.
"""
