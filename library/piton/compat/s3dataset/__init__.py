"""The Amazon S3 plugin for PyTorch: `awsio.python.lib.io.s3` and its module `s3dataset`."""

from piton.compat.s3dataset.archives import reraise_exception, tardata, zipdata
from piton.compat.s3dataset.datasets import (
    S3BaseClass,
    S3Dataset,
    S3IterableDataset,
    ShuffleDataset,
)
from piton.compat.s3dataset.handler import file_exists, get_file_size, list_files

__all__ = [
    "S3BaseClass",
    "S3Dataset",
    "S3IterableDataset",
    "ShuffleDataset",
    "file_exists",
    "get_file_size",
    "list_files",
    "reraise_exception",
    "tardata",
    "zipdata",
]
