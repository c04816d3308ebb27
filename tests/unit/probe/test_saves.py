"""The line of a save is the one where something could be added to it."""

from checkpoint_doctor.probe.state.saves import place_of_save


def write(state, training_code=()):
    return place_of_save(state, training_code)


def on_first_rank(*args, **options):
    return write(*args, **options)


def collect(model):
    return write({"model": model})


def train(state):
    return write(state, {train.__code__})


def test_helpers_that_are_handed_the_dict_are_passed_over():
    assert write({"step": 1}).source.startswith('assert write({"step": 1})')
    assert on_first_rank({"step": 2}).source.startswith('assert on_first_rank({"step": 2})')
    assert on_first_rank(state={"step": 3}).source.startswith("assert on_first_rank(state=")


def test_a_helper_that_makes_the_dict_has_the_line():
    assert collect({}).source == 'return write({"model": model})'


def test_the_function_that_trains_is_no_helper():
    assert train({}).source == "return write(state, {train.__code__})"
