"""Running schedules by their seeds."""

from collections import Counter

from tests.simulation.cluster import Cluster
from tests.simulation.kernel import World
from tests.simulation.rivals import Rivals
from tests.simulation.substitutes import substituted

SCENARIOS = {"rivals": Rivals, "nodes": Cluster}


def simulate(scenario, seeds, *, verbose=False, on_failure=None):
    """Counts of all that happened. The first failure is raised, unless `on_failure` takes it."""
    counts = Counter()
    with substituted() as scratch:
        for seed in seeds:
            world = World(seed, verbose=verbose)
            try:
                SCENARIOS[scenario](world, scratch).run()
            except Exception as error:
                error.add_note(f"Replay: python -m tests.simulation {scenario} --replay {seed}")
                if on_failure is None:
                    raise
                on_failure(seed, error)
            counts.update(world.counts, schedules=1)
    return counts
