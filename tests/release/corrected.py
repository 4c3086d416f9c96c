"""The recorded runs whose results have been corrected since their release.

Such a run may give other batches. Its states must still load, and every row that the old run owed must come.
"""

from fnmatch import fnmatchcase

# One name a line, which may have the wildcard *. "RELEASE: NAME" is the record of one release alone, and
# "order_1: NAME" is a recipe of tests/test_compatibility.py.
CORRECTED = """
holdout
* held out
train side
test side
order_1: permuted
order_1: held twice
SmolLM
pack answers
chat*
ranks before filler
*mixture*
*schedule*
every row once
weights and caps
temperature
nested
by tokens
new weights
new task, twice changed
files mixed
group_by
files weighed
* a shuffled group
order_1: mixed
order_1: packed
"""

# What these owe depends on the rule that ends them, so once corrected they need only go on.
OWE_NO_SET = """
"""


def is_listed(listing, release, name):
    return any(fnmatchcase(each, line) for line in listing.splitlines() for each in (name, f"{release}: {name}"))
