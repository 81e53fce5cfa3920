"""Requests to save, as they pass through the bucket. They lie among one generation's messages."""

from piton.run.entry import Id, Record, Text

AVAILABILITY_KEY = "save/availability"
"""Absent unless node 0 looks for requests."""
ASKS = "save/asks"
"""A folder of empty records. Each is named by a token, or by STOP."""
ANSWERS = "save/answers"
CURRENT_KEY = "save/current"
STOP = "stop"
"""The id of the request that a stop notice causes. A generation has one at most."""


class Availability(Record):
    refusal: Text | None = None
    listens: bool = False
    """If not, the trainer is expected to, once it has started."""


class Current(Record):
    """The request that node 0 wants every node to pass to its trainer."""

    id: Text
    done: bool = False


class Answer(Record):
    checkpoint: Id | None = None
    problem: Text | None = None
