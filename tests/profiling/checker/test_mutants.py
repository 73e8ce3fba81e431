"""`benchmarks/mutants.py` tries many more."""

from itertools import islice

import pytest

from tests.support.interleavings import harm
from tests.support.mutants import MUTATIONS, judged_mutants
from tests.support.schedules import kernel, record, streams, wait

WRITE, READ = kernel("write", writes={"a": 0}), kernel("read", {"a": 0})


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (streams([WRITE, record(0)], [wait(0), READ]), None),
        (streams([WRITE], [READ]), "wrong read"),
        (streams([WRITE, READ], [kernel("other", writes={"b": 32})]), "wrong read"),
        (streams([wait(0), record(1)], [wait(1), record(0)]), "deadlock"),
        (streams([record(0), record(0)], [wait(0), wait(0)]), "deadlock"),
    ],
)
def test_the_search_of_interleavings_judges_worked_examples(step, expected):
    assert harm([step], loaded=[], members={}) == expected


@pytest.mark.parametrize("count", [250, pytest.param(500, marks=pytest.mark.slow)])
def test_the_checker_fails_exactly_the_mutants_that_some_interleaving_harms(count):
    mutants = list(islice(judged_mutants(seed=0), count))
    assert [(mutant.mutation, mutant.harm, mutant.verdict.violations) for mutant in mutants if not mutant.agree] == []
    assert {mutant.mutation for mutant in mutants} == MUTATIONS.keys()
    assert 0.2 <= sum(mutant.harm is None for mutant in mutants) / len(mutants) <= 0.8
