"""When a save has ended, and what it replaces. No I/O: files are seen through an Inspector.

Start at `timeline.py`. Besides the words of docs/glossary.md, this package uses these:

look      One listing of the directory. The timeline is given one after another.
head      The save of the run's newest checkpoint.
series    A path with its numbers blanked, such as `step_#/model.pt`. Saves are compared by these.
part      The files of one series that one save wrote.
root      The file or folder whose name has the number that counts saves, such as `step_100`.
member    A root on the disk. Members that may replace one another form a family.
slot      A numbered name that is written again, so that its number is not a step.
weighty   Of a file: it can begin a save, as weights can. Any other file is lighter.
scratch   A file that comes and goes within a save.
proof     A reason, such as a cut-off file, that always keeps a save from being complete.
doubt     A reason, such as a missing file, that lapses when the next save begins.
"""
