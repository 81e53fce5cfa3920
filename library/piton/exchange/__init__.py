"""Coach's protocol for handing checkpoints to readers through a prefix. Not a public API.

A writer puts the empty object `.lock`, then the files, then the pointer, and deletes `.lock`.
Readers wait while `.lock` exists. Two objects of ours, which Coach ignores, add what that lacks:
a ledger of who writes and what was written, and a heartbeat that tells a dead writer from a slow.
"""
