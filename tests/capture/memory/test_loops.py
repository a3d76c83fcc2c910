"""`JAXProfiler`'s training and inference loops."""

import itertools
from collections import UserDict, namedtuple

import jax.numpy as jnp
import numpy as np
import pytest

from nnxprof import NnxprofError, memory


def trained_on(dataset, **arguments):
    batches = []
    memory.JAXProfiler().profile_training(batches.append, dataset, **arguments)
    return batches


def inferred_on(data, **arguments):
    batches = []
    memory.JAXProfiler().profile_inference(batches.append, data, **arguments)
    return batches


def calls():
    return {summary["name"]: summary["calls"] for summary in memory.get_profile_summaries()}


def test_training_has_a_block_for_the_whole_each_epoch_and_each_step():
    assert trained_on([7, 8, 9], epochs=2, steps_per_epoch=2) == [7, 8, 7, 8]
    assert calls() == {"training": 1, "epoch_0": 1, "epoch_1": 1, "step_0": 2, "step_1": 2}


@pytest.mark.parametrize("epochs", [1, 3])
def test_an_endless_generator_gives_up_only_the_batches_that_are_used(epochs):
    endless = (number for number in itertools.count())

    assert trained_on(endless, epochs=epochs, steps_per_epoch=2) == list(range(2 * epochs))
    assert next(endless) == 2 * epochs


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: (number for number in (1, 2)), None),
        (lambda: iter([1, 2]), 2),
        (lambda: lambda: (number for number in (1, 2)), 5),
    ],
    ids=["generator", "iterator of a list", "function"],
)
def test_a_finite_dataset_is_used_again_in_each_epoch(make, steps):
    assert trained_on(make(), epochs=2, steps_per_epoch=steps) == [1, 2, 1, 2]


def test_a_generator_that_runs_out_is_a_clear_error():
    with pytest.raises(NnxprofError, match="ran out of batches before epoch 1"):
        trained_on((number for number in (1, 2)), epochs=2, steps_per_epoch=2)


def test_training_takes_a_dict_of_arrays_along_its_first_axis():
    first, second = trained_on({"x": np.arange(6).reshape(2, 3), "y": np.arange(2)})

    assert (first["x"].tolist(), second["x"].tolist(), second["y"]) == ([0, 1, 2], [3, 4, 5], 1)


@pytest.mark.parametrize("array", [np.arange, jnp.arange])
def test_inference_keeps_a_last_short_batch(array):
    assert [batch.tolist() for batch in inferred_on(array(5), batch_size=3)] == [[0, 1, 2], [3, 4]]
    assert calls() == {"inference": 1, "inference_batch_0": 1, "inference_batch_1": 1}


@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_a_dict_of_arrays_is_sliced_into_batches(mapping):
    data = mapping(x=np.ones((70, 4)), extras={"mask": np.ones(70), "absent": None})

    shapes = [(batch["x"].shape, batch["extras"]["mask"].shape) for batch in inferred_on(data)]

    assert shapes == [((32, 4), (32,)), ((32, 4), (32,)), ((6, 4), (6,))]


def test_a_named_tuple_of_arrays_is_sliced_and_a_list_holds_ready_batches():
    pair = namedtuple("Pair", "x y")(np.ones(3), np.ones(3))

    assert [len(batch.y) for batch in inferred_on(pair, batch_size=2)] == [2, 1]
    assert [len(batch) for batch in inferred_on(list(pair), batch_size=2)] == [3, 3]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, r"data\['x'\] has 3, data\['y'\] has 4"),
        ({"x": np.ones(3), "scale": 2.0}, r"data\['scale'\] is not an array with a batch axis"),
        (np.float32(1), "not an array with a batch axis"),
        (None, "NoneType is not iterable"),
    ],
)
def test_data_that_cannot_be_batched_is_a_clear_error(data, message):
    with pytest.raises(NnxprofError, match=message):
        inferred_on(data)


@pytest.mark.parametrize("batch_size", [0, -1, 2.5, None])
def test_a_bad_batch_size_is_a_clear_error(batch_size):
    with pytest.raises(ValueError, match="batch_size must be a whole number, 1 or more"):
        inferred_on([np.ones(2)], batch_size=batch_size)


@pytest.mark.parametrize("argument", ["epochs", "steps_per_epoch"])
def test_a_negative_count_is_a_clear_error(argument):
    with pytest.raises(NnxprofError, match=argument):
        trained_on([1], **{argument: -1})
