"""Intel Coach's protocol for handing a checkpoint to readers through a prefix. Not a public API.

`piton.compat.coach` and `checkpoints.publish` both speak it. A writer puts the empty object
`.lock`, then the files, then a pointer that names the checkpoint, and deletes `.lock`. Readers wait
while `.lock` exists. Piton adds two objects, which Coach ignores: a record of who writes and what
was written, and a heartbeat that tells a dead writer from a slow one.
"""
