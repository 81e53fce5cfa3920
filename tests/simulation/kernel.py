"""Processes and threads as greenlets on a virtual clock. A seed decides every interleaving."""

import heapq
import itertools
import random
from collections import Counter

from greenlet import GreenletExit, getcurrent, greenlet

INSTANT = 0.001
"""The shortest wait, so that a loop which polls still lets time pass."""
_YEAR_2030 = 1_893_456_000


class Violation(AssertionError):
    """A guarantee was broken."""


class Process:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.alive = True
        self.paused_until = 0.0
        self.slowness = 1.0
        self.rate = 1.0
        self._origin = world.random.uniform(100, 1e6)
        self.wall_offset = 0.0
        self.on_crash = lambda: None
        self.open_files = []

    def monotonic(self):
        return self._origin + self.rate * self.world.now

    def wall_ns(self):
        return _YEAR_2030 * 10**9 + int((self.wall_offset + self.world.now) * 1e9)

    def spawn(self, work):
        task = Task(self, work)
        self.world.tasks.append(task)
        self.world.schedule(task, 0)
        return task

    def pause(self, seconds):
        self.world.note("pauses", self.name, seconds)
        self.paused_until = max(self.paused_until, self.world.now + seconds)

    def kill(self):
        """Its threads never run again, so no `finally` cleans up: as after SIGKILL."""
        self.alive = False
        for file in self.open_files:
            file.close()

    def crash(self):
        self.world.note("crashes", self.name)
        self.kill()
        self.on_crash()


class Task(greenlet):
    def __init__(self, process, work):
        super().__init__(work, process.world.main)
        self.process = process
        self.ticket = 0


class Event:
    """As `threading.Event`."""

    def __init__(self):
        self._flag = False
        self._waiting = []

    def is_set(self):
        return self._flag

    def set(self):
        self._flag = True
        waiting, self._waiting = self._waiting, []
        for task in waiting:
            task.process.world.schedule(task, 0)

    def clear(self):
        self._flag = False

    def wait(self, timeout=None):
        if not self._flag:
            task = getcurrent()
            self._waiting.append(task)
            task.process.world.sleep(None if timeout is None else timeout / task.process.rate)
            if task in self._waiting:
                self._waiting.remove(task)
        return self._flag


class World:
    def __init__(self, seed, *, verbose=False):
        self.seed, self.verbose = seed, verbose
        self.random = random.Random(seed)
        self.now = 0.0
        self.counts = Counter()
        self.main = getcurrent()
        self.tasks = []
        self.bucket = None
        self.disks = {}
        self._queue = []
        self._order = itertools.count()
        self._over = False

    def process(self, name, *, skewed=False):
        process = Process(self, name)
        if skewed:
            self.note("skewed clocks", name)
            process.rate = self.random.choice((0.3, 0.9, 1.1, 4.0))
            process.wall_offset = self.random.uniform(-600, 600)
        return process

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, what, *details):
        self.counts[what] += 1
        self.say(f"[{what}]", *details)

    def say(self, *words):
        if self.verbose:
            process = getattr(getcurrent(), "process", None)
            print(f"{self.now:9.3f} {process.name if process else '-':16}", *words)

    def require(self, holds, guarantee, *details):
        """Goes straight to the caller of `run`, so the code under test cannot swallow it."""
        if not holds:
            words = " ".join(map(str, details))
            self.main.throw(Violation(f"seed {self.seed}, {self.now:.3f} s: {guarantee}: {words}"))

    def schedule(self, task, delay):
        task.ticket = next(self._order)
        heapq.heappush(self._queue, (self.now + delay, task.ticket, task))

    def later(self, delay, action):
        """Something that the network or the cluster does, whoever has died by then."""

        def work():
            self.sleep(delay)
            action()

        Process(self, "world").spawn(work)

    def sleep(self, seconds):
        """True seconds. None: until the task is scheduled again."""
        if self._over:
            raise GreenletExit
        if seconds is not None:
            self.schedule(getcurrent(), max(seconds, INSTANT))
        self.main.switch()

    def until(self, condition, pause=0.25):
        while not condition():
            self.sleep(pause)

    def run(self, story, deadline):
        """Until `story` returns. An exception in any task ends the run."""
        director, queue = self.process("director").spawn(story), self._queue
        try:
            while not director.dead:
                self.now, ticket, task = heapq.heappop(queue)
                process = task.process
                if ticket != task.ticket or not process.alive:
                    continue
                self.require(self.now < deadline, "progress", "the run did not end")
                if process.paused_until > self.now:
                    heapq.heappush(queue, (process.paused_until, ticket, task))
                else:
                    task.switch()
        finally:
            self._over, self.verbose = True, False
            for task in self.tasks:
                while task:
                    task.throw()
