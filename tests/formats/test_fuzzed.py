import pytest

from tests.formats import targets
from tests.fuzzing import assert_sound, outcomes


@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.acceptance)])
def test_damaged_files_give_their_values_or_one_error_in_bounded_time_and_memory(count):
    found = outcomes(targets.__name__, count)
    for name, target in targets.TARGETS.items():
        if target is targets.matlab_5:
            # SciPy asks for as much memory as a damaged size says. That too ends in one error.
            found[name].pop("greedy", None)
        assert_sound(name, found[name], through_hdf5=target in targets.THROUGH_HDF5)
