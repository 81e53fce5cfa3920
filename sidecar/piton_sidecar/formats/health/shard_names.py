"""What DCP's `.metadata` calls an item of a shard. The shards themselves hold no names."""

import io
from contextlib import suppress
from pathlib import Path

from piton_sidecar.formats.checks import MAX_JSON, open_regular
from piton_sidecar.formats.health import storages


def real_name(shard: Path, found: str) -> str:
    """`found` is the name in the findings, which stays if the metadata does not tell better."""
    if not found.startswith(f"{shard.name}#"):
        return found
    with suppress(Exception), open_regular(shard.with_name(".metadata")) as file:
        root = storages.read(io.BytesIO(file.read(MAX_JSON)))
        places = storages.pairs(storages.fields(root)["storage_data"])
        items = [(storages.fields(index), storages.fields(place)) for index, place in places]
        own = [
            (place["offset"], index["fqn"])
            for index, place in items
            if place["relative_path"] == shard.name and type(place["offset"]) is int
        ]
        name = sorted(own, key=lambda item: item[0])[int(found.rpartition("#")[2])][1]
        return name if isinstance(name, str) else found
    return found
