from hypothesis import given
from hypothesis import strategies as st

from checkpoint_doctor.base.search import largest_that_holds


@given(edge=st.integers(0, 1000), start=st.integers(0, 2000), stride=st.integers(1, 50))
def test_the_search_finds_the_edge_in_few_tries(edge, start, stride):
    tries = []
    assert largest_that_holds(lambda n: tries.append(n) or n <= edge, start, 1000, stride) == edge
    assert len(tries) == len(set(tries)) <= 22
