import csv
import io
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.reading import read_list
from longhaul.tables import (
    SEPARATORS,
    SPACES,
    as_number,
    decoded,
    find_table,
    is_text,
    normalise_name,
    read_number,
)
from tests.capped import refusals
from tests.fetch.fuzzing import for_all, mutants, outcomes, rounds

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
    table = find_table(text, "it", lambda cells: "second" in map(normalise_name, cells))
    found = [(line, *row.values()) for line, row in table.records(["firstone", "second"])]
    assert found == list(table.frame().itertuples()) == [(n, *r) for n, r in enumerate(rows, 4)]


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


def cells_of(text, separators=SEPARATORS):
    table = find_table(text, "it", lambda cells: cells[:2] == ["a", "b"], separators)
    if table is None:
        raise LonghaulError("no table")
    return table, [list(cells.values()) for _, cells in table.records(["a", "b"])]


@rounds(100)
def test_a_quoted_cell_keeps_all_that_is_in_it_whatever_spaces_are_around_it(count):
    pieces = st.lists(st.sampled_from(['"', '" ', " ", ",", ";", "\n", "x"]), max_size=5)
    cells, spaces = pieces.map(lambda each: f"<{''.join(each)}>"), st.sampled_from(["", "  "])

    @for_all(
        count, st.lists(st.lists(cells, min_size=2, max_size=2)), st.sampled_from(",;"), spaces
    )
    def _(rows, separator, space):
        quoted = [[space + '"' + cell.replace('"', '""') + '"' + space for cell in r] for r in rows]
        _, found = cells_of("\n".join(map(separator.join, [["a", "b"], *quoted])))
        assert found == rows


def test_a_quote_that_is_never_closed_is_named_where_it_opens():
    with pytest.raises(LonghaulError, match="line 3, is not CSV"):
        cells_of('a,b\n1,2\n3,"4\n5,6\n7,8\n')


@rounds(300)
def test_a_damaged_table_gives_whole_rows_or_an_error(count):
    text = 'A title\na,b,c\n1,"x, ""y"" ,z",é\n"two\nlines",2.5,\n'
    samples = [text.encode(), text.replace(",", ";").encode("utf-16"), b'a b c\n1 "x y" 3 (m)\n']

    def read(content):
        is_text(content)
        table, _ = cells_of(decoded(content), (*SEPARATORS, SPACES))
        return table, table.frame()

    words = [b'"', b'" ', b",", b";", b"\n", b"\r", b" ", b"\0", b"\xff\xfe"]
    for _, (table, frame) in outcomes(read, mutants(samples, count, words)):
        assert frame.shape[1] == len(table.header.cells)
        assert all(isinstance(cell, str) for cell in frame.to_numpy().ravel())


@rounds(2000)
def test_a_damaged_number_is_what_float_makes_of_it_or_an_error(count):
    def read(cell):
        return read_number(cell, "x", "it", decimal_commas=False)

    cases = mutants([b"-12.5e-3", b"1,234,567.5", b"0,25", b"1 234"], count, [b".", b",", b"e"])
    for cell, value in outcomes(read, (case.decode(errors="replace") for case in cases)):
        readings = [cell, cell.replace(",", "."), re.sub("[,' ]", "", cell)]
        readings.append(re.sub("[.' ]", "", cell).replace(",", "."))
        assert value in map(_float_or_none, readings)


def _float_or_none(text):
    with suppress(ValueError):
        return float(text.replace("D", "e"))


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["r", ".17e", ",.4f"]))
def test_any_number_comes_back(value, style):
    text = repr(value) if style == "r" else format(value, style)
    assert as_number(text) == float(text.replace(",", ""))


@pytest.mark.slow
def test_tables_past_a_limit_are_refused_within_a_cap_on_memory_and_time():
    setup = """
        from longhaul.tables import SPACES, find_table, read_number

        def read(text, separator=","):
            list(find_table(text, "it", lambda cells: "a" in cells, [separator]).records("a"))
    """
    attempts = {
        r"read('a' + ',b' * 100_000 + '\n1' * 100_000)": "more than 50,000,000 cells",
        r"read('a,b\n' + ',' * 51_000_000)": "more than 50,000,000 cells",
        r"read('a,b\n1,' + '2' * 2**24)": "line 2, is longer than 16,777,216",
        r"read('a b\n' + '1 ' * 2**24, SPACES)": "line 2, is longer than 16,777,216",
        r"""read('a,b\n"1" ,"' + ',"" ' * 10**6)""": "line 2, is not CSV",
        "read_number('1' * 10**6 + 'x', 'x', 'it', decimal_commas=False)": "Give a number",
        "read_number('1' + ',000' * 10**6, 'x', 'it', decimal_commas=False)": "Give a number",
    }
    messages = refusals(setup, *attempts, memory_mb=500, cpu_s=10)
    for message, expected in zip(messages, attempts.values(), strict=True):
        assert expected in message
        assert len(message) < 200
