import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.reading import read_list
from longhaul.tables import as_number, decoded, find_table, plain_name

CELLS = st.text('aé1 ,;|"\t', max_size=5).map(lambda text: f"<{text}>")
A, B = "https://example.org/a,1.npy", "https://example.org/b.npy?v=2;3"


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_any_table_comes_back_however_it_was_saved(rows, separator, encoding, ending, quoting):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([["A title, of sorts"], ["", ""], ["First One", "SECOND"], *rows, ["", ""]])
    text = decoded(stream.getvalue().encode(encoding))
    table = find_table(text, "it", lambda cells: "second" in map(plain_name, cells))
    found = [(line, *row.values()) for line, row in table.records(["firstone", "second"])]
    assert found == [(line, *row) for line, row in enumerate(rows, 4)]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("−1,5", -1.5),
        ("1.234,5", 1234.5),
        ("1,234.5", 1234.5),
        ("1\xa0234", 1234),
        ("1,234,567", 1234567),
        ("1234,567", 1234.567),
        ("1,5E-06", 1.5e-6),
        ("1.5D+02", 150),
        ("1,234,5", None),
        ("1_0", None),
        ("1e999", None),
        ("nan", None),
    ],
)
def test_a_number_is_read_as_people_write_it(cell, value):
    assert as_number(cell) == value


@pytest.mark.parametrize(
    "text",
    [
        f"My crystals\n\nURL\n{A}\n,,\n{B}\n",
        f'name;Link;size\na;{A};1\n;;\nb;"{B}";2\n',
        f"url\tnote\n{A}\tgood, or so\n{B}\n",
        f"# url\n{A}\n{B}\n",
    ],
)
def test_a_list_of_addresses_may_be_a_column_of_a_table(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-16")
    assert [each.url for each in read_list(tmp_path / "a.csv", None, "it")[0]] == [A, B]


def test_an_address_that_a_separator_cuts_in_two_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text(f"name,url\na,{A}\n")
    with pytest.raises(LonghaulError, match=r"line 2, has more cells.*quotes around the address"):
        read_list(tmp_path / "a.csv", None, "it")
