"""What a person sees of a long transfer."""

import io
import logging
import os
import pty
import sys
from contextlib import suppress

import pytest

from piton.transfer.meter import Meter
from piton_sidecar.cli import progress
from tests.support.wait import until

MIB = 1 << 20


@pytest.fixture
def meter(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "piton")
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "meter", Meter())
    return progress.meter


@pytest.mark.parametrize(
    ("done", "text"),
    [(60 * MIB, "60.0 MiB of 1.0 GiB, 6.0 MiB/s, 2m left"), (500, "500 B of 1.0 GiB")],
)
def test_a_reading_has_a_rate_once_it_means_something(done, text):
    assert str(progress.Reading(done, 1024 * MIB, 10.0)) == text


def test_what_a_failed_transfer_did_not_move_is_no_longer_expected(meter):
    with suppress(OSError), meter.expecting(10) as advance:
        advance(3)
        raise OSError
    assert (meter.moved, meter.expected) == (3, 3)


def test_off_a_terminal_there_are_lines_that_count_later_batches(meter, caplog, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with progress.shown("storing", total=lambda: 9 * MIB), meter.expecting(4 * MIB) as advance:
        advance(2 * MIB)
        until(lambda: "storing: 2.0 MiB of 9.0 MiB, " in caplog.text)
    assert "━" not in sys.stderr.getvalue()


def test_a_terminal_gets_a_bar_but_not_while_the_trainer_has_it(meter, caplog, monkeypatch):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "80"})
    asked, free = [], False
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w", encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        shown = progress.shown("storing", when=lambda: asked.append(1) or free)
        with meter.expecting(4 * MIB) as advance, shown:
            until(lambda: len(asked) > 2)
            assert screen.read() is None
            free, seen = True, bytearray()
            until(lambda: seen.extend(screen.read() or b"") or b"0 B of 4.0 MiB" in seen)
            advance(2 * MIB)
            until(lambda: seen.extend(screen.read() or b"") or b" left" in seen)
        monkeypatch.undo()
    assert "━" in seen.decode(errors="replace")
    assert caplog.text == ""
