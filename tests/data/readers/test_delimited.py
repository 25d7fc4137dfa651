import pytest

from polymoe.errors import UserError
from tests.helpers.texts import read

CLEAN = [{"q": "é, 1", "a": "x"}, {"q": "b", "a": "y"}]
COMMAS = 'q,a\n"é, 1",x\nb,y\n'
SEMICOLONS = "q;a\né, 1;x\nb;y\n"
HEADLESS = {"columns": ["q", "a"]}

SAVED = {
    "hint.csv": ("sep=;\n" + SEMICOLONS, {}),
    "rare_hint.csv": ('"sep=~"\r\n' + SEMICOLONS.replace(";", "~"), {}),
    "hint_without_header.csv": ("sep=,\n" + COMMAS[4:], HEADLESS),
    "semicolons_without_header.csv": (SEMICOLONS[4:], HEADLESS),
    "semicolons.tsv": (SEMICOLONS, {}),
    "commas.tsv": (COMMAS, {}),
    "tabs.csv": (SEMICOLONS.replace(";", "\t"), {}),
    "trailing.csv": (SEMICOLONS.replace("\n", ";;\n"), {}),
    "trailing_in_header.csv": (SEMICOLONS.replace("\n", ";\n", 1), {}),
    "trailing_in_rows.csv": ("q;a\né, 1;x;\nb;y;;\n", {}),
    "only_separators.csv": (';;\nq;a\n;\né, 1;x\n"";""\nb;y\n;;;;\n', {}),
    "double_spaced.csv": (COMMAS.replace("\n", "\r\r\n"), {}),
    "padded_title.csv": ("Questions, May 2024;\nBy the team;\n;\n" + SEMICOLONS, {}),
    "quoted_title.csv": ('"Questions, May",\n' + COMMAS, {}),
    "title_with_a_comma.csv": ("Questions, May 2024\n" + COMMAS, {}),
    "wide_title.csv": ("Export,2024,May\n" + COMMAS, {}),
    "title_set_apart.csv": ("Exported;May\n;\n" + SEMICOLONS, {}),
    "ten_titles.csv": ("Title\n" * 10 + COMMAS, {}),
    "spaced_and_quoted.csv": ('"q", "a"\n"é, 1", "x"\n"b", "y"\n', {}),
    "spaced_and_trailing.csv": ('q, a,\n"é, 1", x,\nb, y,\n', {}),
    "joined_and_quoted.csv": ('\ufeff"q","a"\n"é, 1","x"\n\ufeff"q","a"\n"b","y"\n', {}),
    "joined_with_titles.csv": ("Export;\nq;a\né, 1;x\nExport;\nQ; A\nb;y\n", {}),
    "joined_without_header.tsv": ("\ufeffé, 1\tx\n\ufeffb\ty\n", HEADLESS),
    "short_total.csv": ("q,a,n\n" + '"é, 1",x,1\nb,y,2\nGrand total:,3\n', {}),
}
REFUSED = {
    "short.csv": ("q,a,note\n1,2\n", {}, r"line 2: found 2 cells .* Add the missing cells"),
    "note.csv": (COMMAS + "\nSource: a survey\n", {}, r"line 5: .* remove the row if it is a note"),
    "long.csv": (COMMAS + "Well, why?,z\n", {}, r"line 4: found 3 cells .* Put quotes around"),
    "shifted.csv": ("q,a,note\nWell, why?,z,\n", {}, r"line 2: found 4 cells .* Put quotes around"),
    "joined_in_another_order.csv": (COMMAS + "a,q\nz,c\n", {}, r"line 4: found the header 'a', 'q'"),
    "other_order.csv": ("a,q\nz,c\n", HEADLESS, r"line 1: found the header 'a', 'q', but the columns are 'q', 'a'"),
    "sorted_with_its_header.csv": ("b,y\nq,a\nr,z\n", {}, r"line 1: .*If that line is a title, remove it"),
    "sorted_and_double_spaced.csv": ("b,y\n\nq,a\n\nr,z\n", {}, r"line 1: .*If that line is a title, remove it"),
    "eleven_titles.csv": ("Title\n" * 11 + COMMAS, {}, r"line 1: .*If that line is a title, remove it"),
    "misspelt_below_a_title.csv": ("Export\nq;aa\n1;2\n", {}, r"line 2: no column 'a'; found 'q', 'aa'"),
    "two_delimiters.csv": ("1,5;x\n2,5;y\n", HEADLESS, r"both at ',' and at ';'. Set 'delimiter'"),
    "excel.tsv": ('q\ta\nb\ty\n"é, 1"\tx\n', {}, r"line 3: .* is quoted as in CSV"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_as_its_clean_form(write, name):
    content, settings = SAVED[name]
    rows = read(write(name, content), ["q", "a"], **settings)
    assert [{key.strip(): cell for key, cell in row.items() if key != "n"} for row in rows] == CLEAN


@pytest.mark.parametrize("name", REFUSED)
def test_a_table_that_could_be_misread_is_refused(write, name):
    content, settings, message = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(name, content), ["q", "a"], **settings)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_breaks_in_a_cell_do_not_depend_on_the_line_ends(write, end):
    content = '"the\nquestion",a\n"one\n\ntwo",x\n'.replace("\n", end)
    assert read(write("a.csv", content), ["The question"]) == [{"the\nquestion": "one\n\ntwo", "a": "x"}]


@pytest.mark.parametrize("wanted", [[], ["text"]])
@pytest.mark.parametrize(
    "content",
    [
        "Text\nid;text\n1;a, b\n",
        "sep=;\ntext\na, b\n",
        'Export\n\ntext\n"a, b"\n',
        ',,text\n,,"a, b"\n',
        "text\t\na, b\t\n",
    ],
)
def test_a_table_with_one_column_to_use(write, content, wanted):
    assert [row["text"] for row in read(write("a.csv", content), wanted)] == ["a, b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text\nDear all,\n", "line 2: found 2 cells"),
        ("A, B\t\ntext\t\na\t\n", "line 1: .* is a title"),
        ("Export\ntext\na\n\ntext\nb\n", "line 1: .* is a title"),
    ],
)
def test_a_table_of_one_column_loses_nothing_in_silence(write, content, message):
    with pytest.raises(UserError, match=message):
        read(write("a.csv", content), ["text"])


@pytest.mark.parametrize("last", ["Total,42", "total,1", "Export,"])
def test_a_last_row_that_could_be_a_record_is_one(write, last):
    rows = read(write("a.csv", f"Export,\nq,a\ngreat,1\n{last}\n"), ["q", "a"])
    assert [",".join(row.values()) for row in rows] == ["great,1", last]


def test_rows_that_only_resemble_a_total_or_quoting_are_data(write):
    rows = [["Total", "3"], ['"Hi, you."', "x"], ["Yes, me.", "y"], ["Total", "Summe"]]
    content = "".join("\t".join(row) + "\n" for row in rows)
    assert [list(row.values()) for row in read(write("a.tsv", content), **HEADLESS)] == rows
