"""How often the checker agrees with a search of every interleaving, on schedules with one change each.

Usage: python -m benchmarks.mutants [COUNT] [SEED]
"""

import sys
from collections import Counter, defaultdict
from itertools import islice

from tests.support.mutants import MUTATIONS, judged_mutants


def main(count=5000, seed=0):
    tally = defaultdict(Counter)
    for mutant in islice(judged_mutants(seed), count):
        for row in (mutant.mutation, "all"):
            tally[row][mutant.harm is not None, not mutant.verdict.passed] += 1
    print("| mutation | harmful | found | harmless | flagged |\n|---|---|---|---|---|")
    for row in (*MUTATIONS, "all"):
        missed, found, passed, flagged = (tally[row][harmful, failed] for harmful in (1, 0) for failed in (0, 1))
        print(f"| {row} | {missed + found} | {found} | {passed + flagged} | {flagged} |")
    return 1 if missed or flagged else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
