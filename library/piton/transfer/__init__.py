"""Parallel, verified transfer of files to and from a store. Not a public API."""

from piton.transfer.content import Content, Download, Stored, Upload
from piton.transfer.transfer import Transfer

__all__ = ["Content", "Download", "Stored", "Transfer", "Upload"]
