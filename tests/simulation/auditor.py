"""Checks the guarantees at every change of the bucket.

It reads the stored JSON by itself, so that it shares no mistake with the code that it checks.
"""

import json

WHOLE = "whole or absent"
ONE_WRITER = "one writer"
FAILS_CLOSED = "restore fails closed"
RETENTION = "only retention deletes"
STORED = "succeeded means stored"
WRITTEN_ONCE = "no key has two contents"
PROGRESS = "progress"

_RESTORED_AREAS = ("checkpoints/", "files/", "manifests/")


class Auditor:
    def __init__(self, world, keep):
        self._world, self._keep = world, keep
        self.history = []
        """Every entry that was ever the newest."""
        self.saves = []
        """All that trainers have written, each as a dict of path and content."""
        self.contents = {}
        """By manifest, the files that it gave when an entry first named it."""
        self.damaged = set()
        self.on_entry = lambda entry: None
        self._keys = {}
        self._live = set()
        self._first_contents = {}
        self._holder = None

    @property
    def listed(self):
        return self.history[-1]["checkpoints"] if self.history else []

    def putting(self, process, key, data):
        require = self._world.require
        if key.startswith("journal/") and data:
            if self._world.bucket.objects.get(key) != data:
                self._appending(process, json.loads(data))
        elif key.startswith("journal/"):
            newest = f"journal/{10**12 - 1 - len(self.history)}.json"
            require(key > newest, ONE_WRITER, process.name, "blanked the newest entry")
        elif key.startswith(_RESTORED_AREAS):
            same = self._first_contents.setdefault(key, data) == data
            self._first_contents[key] = data if same else None
            require(same or key not in self._live, WRITTEN_ONCE, process.name, "rewrote", key)

    def deleting(self, process, key):
        guarantee = RETENTION if process is self._holder else ONE_WRITER
        self._world.require(key not in self._live, guarantee, process.name, "deleted", key)

    def damage(self, checkpoint):
        """Lose, cut or alter one of its objects."""
        world, objects = self._world, self._world.bucket.objects
        key = world.random.choice(self._keys[checkpoint["manifest"]])
        if data := objects.pop(key, None):
            world.note("damaged objects", key)
            self.damaged.add(key)
            if spoilt := world.random.choice((None, data[:-1], data[:-1] + b"\xff")):
                objects[key] = spoilt

    def is_damaged(self, checkpoint):
        """Itself, or one that it needs."""
        ids = {checkpoint["id"], *checkpoint["needs"]}
        return any(key.split("/")[1] in ids for key in self.damaged)

    def _appending(self, process, entry):
        world, before = self._world, self.history[-1] if self.history else None
        who = f"{process.name} wrote entry {entry['sequence']}"
        world.require(entry["sequence"] == len(self.history) + 1, ONE_WRITER, who, "again")
        if before and entry["epoch"] == before["epoch"]:
            world.require(entry["holder"] == before["holder"], ONE_WRITER, who, "without the lock")
        elif before:
            world.require(entry["epoch"] > before["epoch"], ONE_WRITER, who, "after a takeover")
            world.note("takeovers of a held lock" if before["state"] == "held" else "handovers")
        if world.verbose:
            names = [each["id"] for each in entry["checkpoints"]]
            world.say("entry", entry["sequence"], entry["state"], names, entry.get("group", ""))
        owners = [*entry["checkpoints"], *filter(None, [entry.get("files")])]
        for owner in owners:
            if owner["manifest"] not in self._keys:
                self._admit(owner)
        live = {key for owner in owners for key in self._keys[owner["manifest"]]}
        for key in sorted(live - self._live - self.damaged):
            world.require(key in world.bucket.objects, WHOLE, who, "without", key)
            world.require(self._first_contents[key] is not None, WRITTEN_ONCE, who, "with", key)
        self._check_retention(entry["checkpoints"], who)
        world.require(entry.get("files") or not (before or {}).get("files"), RETENTION, who)
        self._live, self._holder = live, process
        self.history.append(entry)
        self.on_entry(entry)

    def _admit(self, owner):
        world, objects, manifest = self._world, self._world.bucket.objects, owner["manifest"]
        world.require(manifest in objects, WHOLE, "an entry names the absent", manifest)
        items = [item for item in json.loads(objects[manifest])["files"] if "key" in item]
        self._keys[manifest] = [manifest, *(item["key"] for item in items)]
        files = self.contents[manifest] = {
            item["path"]: self._first_contents.get(item["key"]) for item in items
        }
        if "id" in owner:
            world.note("commits", owner["id"])
            world.require(files in self.saves, WHOLE, owner["id"], "is no one save:", files)

    def _check_retention(self, now, who):
        keep, before, ids = self._keep, self.listed, {each["id"] for each in now}
        added = [each for each in now if each["id"] not in {old["id"] for old in before}]
        for index, old in enumerate(before):
            # A revision takes the place of the checkpoint that it completes.
            if old["id"] in ids or any(each["name"] == old["name"] for each in added):
                continue
            self._world.note("pruned checkpoints", old["id"])
            later = len(before) - index - 1 + len(added)
            wanted = keep is None or later < keep.last
            wanted = wanted or any(old["id"] in each["needs"] for each in now[-keep.last :])
            if keep and keep.best:
                wanted = wanted or all(old["metrics"]["loss"] < c["metrics"]["loss"] for c in now)
            self._world.require(not wanted, RETENTION, who, "without", old["id"])
