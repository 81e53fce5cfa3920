"""python -m tests.simulation"""

import sys
import time

import click

from tests.simulation.schedules import SCENARIOS, simulate


@click.command()
@click.argument("scenario", type=click.Choice(list(SCENARIOS)), default="rivals")
@click.option("--schedules", type=click.IntRange(min=1), default=1000, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--replay", type=int, metavar="SEED", help="Run one schedule, and tell its story.")
def main(scenario, schedules, first_seed, replay):
    """Check the guarantees under random faults, and count the faults that really occurred."""
    if replay is not None:
        simulate(scenario, [replay], verbose=True)
        return
    failed = []

    def report(seed, error):
        failed.append(seed)
        print(f"FAILED --replay {seed}: {error!r}"[:300], flush=True)

    started = time.process_time()
    counts = simulate(scenario, range(first_seed, first_seed + schedules), on_failure=report)
    seconds = time.process_time() - started
    for what, count in sorted(counts.items()):
        print(f"{count:>12,}  {what}")
    print(f"{len(failed)} of {schedules:,} schedules failed; {seconds:.1f} s of CPU")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
