import collections
import math
from fractions import Fraction

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse

from longhaul.errors import LonghaulError
from longhaul.shards import Field, write, writer
from longhaul.shards.values import ConversionError, cast_exactly

DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFDgG"]
SIZES = st.integers(0, 3)


@st.composite
def fields(draw):
    kind = draw(st.sampled_from(["text", "sparse", None, None]))
    if kind == "text":
        return Field(str)
    shape = draw(st.lists(st.none() | SIZES, min_size=kind == "sparse", max_size=3))
    return Field(draw(st.sampled_from(DTYPES)), shape, kind)


@st.composite
def values_of(draw, field):
    if field.kind == "text":
        return draw(st.text(max_size=5))
    shape = tuple(draw(SIZES) if size is None else size for size in field.shape)
    drawn = {"g": "d", "G": "D"}.get(field.dtype.char, field.dtype)
    return draw(arrays.arrays(drawn, shape)).astype(field.dtype)


def dense(batch, row):
    if not hasattr(batch, "coordinates"):
        return batch[row]
    return batch.padded()[0][row][tuple(slice(size) for size in batch.shapes[row])]


@settings(max_examples=40)
@given(st.data(), st.dictionaries(st.sampled_from(["a", "φ", "values"]), fields(), min_size=1))
def test_whatever_is_written_reads_back_equal(tmp_path_factory, data, declared):
    folder, samples = tmp_path_factory.mktemp("fields"), []
    sample = st.fixed_dictionaries({name: values_of(field) for name, field in declared.items()})
    codecs = st.sampled_from([None, "gzip", "lzf", "zstd"])
    for _ in range(2):
        added = data.draw(st.lists(sample, max_size=5))
        source = data.draw(st.sampled_from([list, iter]))(added)
        options = {
            "compression": {name: data.draw(codecs) for name in declared},
            "shard_bytes": data.draw(st.sampled_from([None, 100])),
        }
        dataset = write(folder, source, fields=declared, mode="append", **options)
        samples += added
    copied = write(tmp_path_factory.mktemp("copy"), dataset)
    picked = data.draw(st.permutations([*range(len(samples))] * 2))
    for found in (dataset, copied):
        assert (found.fields, len(found)) == (declared, len(samples))
        for name, batch in found.read(picked).items():
            assert len(batch) == len(picked)
            for row, index in enumerate(picked):
                if declared[name].kind == "text":
                    assert batch[row] == samples[index][name]
                else:
                    expected = samples[index][name]
                    np.testing.assert_array_equal(dense(batch, row), expected, strict=True)


def test_samples_that_span_many_blocks_read_back(tmp_path, compression, monkeypatch):
    monkeypatch.setattr(writer, "SPOOL_BYTES", 1000)
    rng = np.random.default_rng(0)
    samples = [rng.random((size, 3)) for size in rng.integers(0, 3000, 90)]
    dataset = write(tmp_path, {"x": samples}, shards=2, compression=compression)
    picked = [*rng.integers(0, 90, 30), *range(40, 50)]
    np.testing.assert_equal(list(dataset.read(picked)["x"]), [samples[n] for n in picked])


def test_an_altered_block_in_the_middle_of_a_sample_is_found(tmp_path):
    values = np.random.default_rng(0).random(9000)
    dataset = write(tmp_path, {"x": [values[:5], values]})
    (path,) = dataset.files
    path.write_bytes(path.read_bytes().replace(values[5000].tobytes(), bytes(8)))
    with pytest.raises(LonghaulError, match=f"{path.name} has been altered in values .* 'x'"):
        dataset.read([1])


def test_sparse_indices_are_as_narrow_as_each_shard_allows(tmp_path):
    places = [7, 300, 70_000, 2**40]
    rows = [sparse.coo_array(([1.5], ([place],)), shape=(2**41,)) for place in places]
    dataset = write(tmp_path, rows, fields=["x"], shards=4)
    for path, width in zip(dataset.files, [1, 2, 4, 8], strict=True):
        with h5py.File(path) as file:
            assert file["x/indices"].dtype.itemsize == width
    assert dataset.read([3, 0, 2, 1])["x"].tocsr().indices.tolist() == [2**40, 7, 70_000, 300]


def test_fields_are_inferred_from_the_first_samples(tmp_path):
    samples = [
        {
            "flag": True,
            "hash": 2**64 - 1 if n else 1,
            "number": 2.5 if n else 1,
            "image": np.zeros((2, 2), ">u2"),
            "points": [[1, 2, 3]] * n,
            "name": np.str_("a"),
            "graph": sparse.eye_array(n + 1, dtype="f4"),
        }
        for n in (0, 2, 2)
    ]
    assert write(tmp_path, samples).fields == {
        "flag": Field(bool),
        "hash": Field("u8"),
        "number": Field(float),
        "image": Field("u2", (2, 2)),
        "points": Field(int, (None, 3)),
        "name": Field(str),
        "graph": Field("f4", (None, None), "sparse"),
    }


@pytest.mark.parametrize(
    ("sample", "fields", "expected"),
    [
        ((1, 2), None, {"0": 1, "1": 2}),
        ([1, 2], ["z", "a"], {"z": 1, "a": 2}),
        ((1, 2), {"z": None, "a": Field("u1")}, {"z": 1, "a": 2}),
        (collections.namedtuple("Pair", "y x")(1, 2), None, {"y": 1, "x": 2}),
        (np.int8(1), ["only"], {"only": 1}),
    ],
)
def test_a_tuples_items_are_named_in_order(tmp_path, sample, fields, expected):
    assert write(tmp_path, [sample], fields=fields)[0] == expected


@pytest.mark.filterwarnings("ignore:Sparse")
def test_tensors_and_scipy_matrices_keep_their_values(tmp_path):
    square = torch.tensor([[0, 1.5], [-2, 0]])
    repeated = sparse.coo_matrix(([-2, 1, 0.5], ([1, 0, 0], [0, 1, 1])))
    sample = {
        "grad": square.clone().requires_grad_(),
        "brain": square.bfloat16(),
        "conjugate": (square + 0j).conj(),
        "coo": square.to_sparse(),
        "csr": square.to_sparse_csr(),
        "hybrid": square.to_sparse(1),
        "repeated": repeated,
        "csc": sparse.csc_array(square.numpy()),
        "densified": repeated,
    }
    dataset = write(tmp_path, [sample], fields={"densified": Field("f2", (2, 2))})
    for name, value in dataset[0].items():
        assert sparse.issparse(value) == (name in ("coo", "csr", "hybrid", "repeated", "csc"))
        assert (value.toarray() if sparse.issparse(value) else value).tolist() == square.tolist()
    assert repeated.nnz == 3


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (np.zeros(2), np.zeros(3), r"has the shape \(3,\), but the field is float64 \(2,\)"),
        (np.float32(1), 0.1, "holds 0.1, which float32 cannot"),
        (np.uint8(1), -1, "holds -1, which uint8 cannot"),
        (1, math.nan, "holds nan"),
        (1.0, 1j, "holds 1j"),
        ([1.0, 2.0], [0.5, 2**53 + 1], "holds 9007199254740993"),
        (1, 2**64, "is of the type int"),
        (1, None, "is of the type NoneType"),
        (1, "1", "holds text"),
        ("a", 1, "holds numbers"),
        ("a", b"a", "holds bytes"),
        ("a", "\udc80", "is not valid Unicode"),
        ([1], [[1], [1, 2]], "is not an array"),
        ([1], np.ma.array([1], mask=[1]), "has masked"),
        ([[1]], [np.ma.array([1], mask=[1])], "has masked"),
    ],
)
def test_a_bad_value_is_refused_by_index_and_field(tmp_path, good, bad, message, processes):
    samples = [{"a": 0, "x": bad if n == 70 else good} for n in range(80)]
    with pytest.raises(LonghaulError, match=f"sample 70, field 'x' {message}"):
        write(tmp_path, samples, shards=2, processes=processes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [1, 70])
@pytest.mark.parametrize("bad", [{}, {"x": 1, "y": 1}, (1, 2)])
def test_a_sample_with_other_fields_is_refused_by_index(tmp_path, index, bad):
    samples = (bad if n == index else {"x": 1} for n in range(80))
    with pytest.raises(LonghaulError, match=f"sample {index} has the fields"):
        write(tmp_path, samples, shard_bytes=100)
    assert not list(tmp_path.iterdir())


def exact(number):
    def part(real):
        if real.dtype.kind != "f":
            return Fraction(int(real))
        return Fraction(*real.as_integer_ratio()) if np.isfinite(real) else str(real)

    return part(number.real), part(number.imag)


@pytest.mark.filterwarnings("ignore")
def test_a_cast_is_allowed_exactly_when_it_keeps_the_value():
    edges = [2**bits + step for bits in (1, 7, 8, 11, 16, 24, 32, 53, 63) for step in (-1, 0, 1)]
    numbers = [0, *edges, *(-edge for edge in edges), 2**64 - 1, 0.1, 1e30, math.nan, math.inf, 1j]
    seeds = [np.array(number) for number in numbers if np.array(number).dtype != object]
    for source in DTYPES:
        for value in {seed.astype(source)[()] for seed in seeds}:
            for target in DTYPES:
                try:
                    found = exact(cast_exactly(np.array(value), target)[()])
                except ConversionError:
                    assert exact(np.array(value).astype(target)[()]) != exact(value)
                else:
                    assert found == exact(value), (value, target)


@pytest.mark.parametrize(
    "arguments",
    [(object,), ("nonsense",), (bytes,), (int, 3), (int, (-1,)), (str, (2,)), (int, (), "sparse")],
)
def test_a_field_that_cannot_be_stored_cannot_be_declared(arguments):
    with pytest.raises(LonghaulError):
        Field(*arguments)
