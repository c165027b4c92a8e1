"""CSV, TSV and plain text, as people save them."""

import csv
import io
import logging

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit.data.items import read_items
from probekit.data.tables import read_table
from probekit.errors import ProbekitError
from probekit.store.tables import write_table

ROWS = [
    ["I told my friend, kindly, that she was right.", 1],
    ['She said "no" and left the café early.', 0],
    ["We walked home; it was raining hard.", 0],
    ["Two lines are here,\nand this is the second.", 1],
    ["The naïve plan cost €1,200 in the end.", 0],
    ["Nobody came to the meeting on Monday.", 1],
]
HEADER = ["text", "label"]
EXPECTED = [(str(at), text, label) for at, (text, label) in enumerate(ROWS)]


def written(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


CLEAN = written([HEADER, *ROWS])
SAME_AS_CLEAN = {
    "clean": CLEAN,
    "semicolons": written([HEADER, *ROWS], delimiter=";"),
    "tabs": written([HEADER, *ROWS], delimiter="\t"),
    "pipes": written([HEADER, *ROWS], delimiter="|"),
    "all quoted": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "backslashed quotes": CLEAN.replace('""', '\\"'),
    "excel's hint": "sep=;\n" + written([HEADER, *ROWS], delimiter=";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "title": "Pilot study\n\n" + CLEAN,
    "title with a comma": "Pilot study, March\n" + CLEAN,
    "padded title": "Pilot study,\n,\n" + CLEAN,
    "comments": "# made by a script, version 2\n# seed 0\n" + CLEAN,
    "footnote": CLEAN + "\nSource: our pilot\n",
    "total": CLEAN + "Total,3\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "no header": written(ROWS),
    "no header, tabs": written(ROWS, delimiter="\t"),
    "no header, label first": written(row[::-1] for row in ROWS),
    "no header, title": "Pilot study\n" + written(ROWS),
    "no header, index": written([at, *row] for at, row in enumerate(ROWS)),
    "empty rows": written([[], HEADER, *ROWS[:2], [], ["", ""], *ROWS[2:], []]),
    "pandas index": pd.DataFrame(ROWS, columns=HEADER, index=range(7, 13)).to_csv(),
    "pandas numbers": pd.DataFrame(ROWS).to_csv(),
    "r row names": written([HEADER, *([at + 1, *row] for at, row in enumerate(ROWS))]),
    "trailing separators": written([*row, ""] for row in [HEADER, *ROWS]),
    "two files joined": written([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "upper case": written([[" TEXT ", "Label"], *ROWS]),
    "other names": written([["Utterance", "Label"], *ROWS]),
    "spaces after commas": CLEAN.replace(",l", ", l").replace(",0\n", ", 0\n").replace(",1\n", ", 1\n"),
    "words for labels": written([HEADER, *([t, ["No", "TRUE"][y]] for t, y in ROWS)]),
    "decimal commas": written([HEADER, *([t, f"{y},0"] for t, y in ROWS)], delimiter=";"),
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "data.json"  # the extension must not matter
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def texts(path, **options):
    return [item.text for item in read_items(path, **options)]


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_a_resaved_file_gives_the_items_of_the_clean_one(save, variant):
    items = read_items(save(SAME_AS_CLEAN[variant]))
    assert [(item.id, item.text, item.label) for item in items] == EXPECTED


def test_the_reader_says_what_it_guessed_and_skipped(save, caplog):
    caplog.set_level(logging.INFO)
    read_items(save(("Pilot study\n\n" + SAME_AS_CLEAN["semicolons"]).encode("cp1252")))
    for note in ("cp1252", "semicolon", "'Pilot study'", "1 empty row", "'text' as the text"):
        assert note in caplog.text


def test_texts_that_look_like_other_values_stay_text(save):
    odd = ["NA", "null", "007", "1e5", "True", " padded ", "#1 fan", "text"]
    assert texts(save(written([HEADER, *([text, 1] for text in odd)]))) == odd


@pytest.mark.parametrize(
    "lines",
    [
        ['"Never closed', "A plain one", 'Five foot 3" tall'],
        ['"Stop," she said.', "A plain one"],
        ['"Wholly quoted"', 'He said "hi" twice'],
    ],
)
def test_bare_quotes_in_a_tsv_are_text(save, lines):
    assert texts(save("text\tlabel\n" + "".join(f"{line}\t1\n" for line in lines))) == lines


def test_quotes_that_may_swallow_rows_need_a_flag(save):
    path = save('text\tlabel\n"It starts here\t1\nIn between\t0\nand ends here"\t1\n')
    with pytest.raises(ProbekitError, match=r"line 2.*--no-quotes"):
        read_items(path)
    assert len(texts(path, quotes=False)) == 3
    assert len(texts(path, quotes=True)) == 1


@pytest.mark.parametrize(
    "lines",
    [
        ["If it rains, we stay.", "If it snows, we ski.", "If it clears, we walk."],
        ["It cost 1,200 euros.", "It took 3,000 years.", "They sold 12,500."],
        ['"Stop," she said.', "No comma here.", "One, two, three.", '"Wholly quoted."'],
        ["[Music] plays softly.", "{Braces} too."],
        ["apple", "answer", "cherry"],
        ["A line\u2028with a separator.", "Another\x0cline."],
    ],
)
def test_plain_text_is_one_item_per_line(save, lines):
    assert texts(save("\n".join(lines) + "\n")) == lines


@pytest.mark.parametrize("header", [[["text"]], [["utterance"]], []])
def test_a_csv_of_one_column_loses_its_quoting(save, header):
    assert texts(save(written(header + [row[:1] for row in ROWS]))) == [row[0] for row in ROWS]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сегодня утром мы долго гуляли по старому городу и пили чай"),
        ("shift_jis", "今日は天気が良いので、公園へ散歩に行きました"),
        ("gbk", "今天天气很好所以我们去公园散步了"),
        ("cp1250", "Dziś rano długo spacerowaliśmy po starym mieście"),
        ("mac-roman", "Ça coûte très cher, même à Noël"),
        ("cp1252", "Ça coûte très cher, même à Noël"),
    ],
)
def test_older_encodings_are_recognised(save, encoding, text):
    assert texts(save(written([HEADER, *[[text, 1]] * 5]).encode(encoding))) == [text] * 5


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("copies", [1, 3000])
@pytest.mark.parametrize("text", ["crème", "señor", "It cost £5", "“No”", "It\u2019s fine", "© Acme™"])
def test_one_western_word_after_plain_rows_is_read(save, caplog, encoding, copies, text):
    rows = [HEADER, *[ROWS[0], ROWS[2], ROWS[3], ROWS[5]] * copies, [text, 1]]
    assert read_table(save(written(rows).encode(encoding)))["text"].iloc[-1] == text
    assert ("not UTF-8" in caplog.text) == (encoding != "utf-8")


@pytest.mark.parametrize("text", ["<meta charset=cp1251> é", "a +AGE- b", "a\x01b", "GIF89a is é", "\ufffd"])
def test_valid_utf8_is_read_as_utf8_whatever_it_resembles(save, caplog, text):
    assert texts(save(f"{text}\n"), file_format="text") == [text]
    assert "not UTF-8" not in caplog.text


def test_mixed_encodings_get_a_warning_and_naming_utf8_finds_the_line(save, caplog):
    path = save("text\né é é\n".encode() + b"caf\xe9\n")
    read_items(path)
    assert "not UTF-8" in caplog.text
    with pytest.raises(ProbekitError, match="Line 3 is not valid utf-8"):
        read_items(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nFine here,1\nWell, not here,0\n", "Line 3 has 3 cells"),
        ("Fine here.,1\nWell, not here.,0\nFine again.,1\n", "Line 2 has 3 cells"),
        ('text,label\n"One, two",1\n"Cut short, in the', "line 3 do not pair up"),
        ("cat,gato\ndog,perro\nbird,ave\n", "--header or --no-header"),
        ("text,Text\nOne here,Two here\n", "named alike"),
        ("text,label\n", "no rows"),
        ("", "no rows"),
        ("text\né é é\n".encode() + b"caf\xc3", "Line 3 is not valid utf-8"),
        ("text,label\nA\0,1\n", "Line 2 holds a NUL"),
        (bytes(range(256)) * 4, "binary"),
        (b"\x80\x04\x95abc", "pickle"),
        (b"\xd0\xcf\x11\xe0abc", "xls"),
        ("version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("<!DOCTYPE html>\n<p>Not found</p>", "web page"),
    ],
)
def test_a_damaged_or_ambiguous_file_is_refused_with_the_cause(save, content, message):
    with pytest.raises(ProbekitError, match=message):
        read_items(save(content))


def test_options_override_each_guess(save):
    assert texts(save("cat,gato\ndog,perro\n"), header=False, text="2") == ["gato", "perro"]
    assert texts(save("text,label\nA,1\n"), file_format="text") == ["text,label", "A,1"]
    assert texts(save("text~label\nA,B~1\n"), separator="~") == ["A,B"]
    assert texts(save("text,id\ntext,label\nA,1\n"), skip_rows=1) == ["A"]
    assert texts(save("text\ncafé\n".encode("mac-roman")), encoding="mac-roman") == ["café"]


def test_a_data_row_of_familiar_words_is_no_header(save):
    rows = [["Hi", "question", "answer"], ["Why", "question", "answer"], ["Go", "order", "answer"]]
    assert read_table(save(written([["text", "kind", "part"], *rows]))).to_numpy().tolist() == rows


def test_a_short_row_is_reported(save, caplog):
    assert [item.label for item in read_items(save("text,label\nOne\nTwo,1\nThree,0\n"))] == [None, 1, 0]
    assert "fewer than 2 cells, first on line 2" in caplog.text


CELLS = st.text(alphabet="ab1 ,;\t\"'=+-@\r\n\\é", max_size=8)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
def test_our_own_tables_read_back_unchanged(tmp_path_factory, pairs):
    path = tmp_path_factory.getbasetemp() / "own.csv"
    rows = [[f"i{at}", *pair] for at, pair in enumerate(pairs)]
    write_table(path, pd.DataFrame(rows, columns=["item", "text", "truth"]))
    assert read_table(path).to_numpy().tolist() == rows


def test_apostrophes_stay_in_a_column_that_was_not_escaped(save):
    assert texts(save("text,label\n'=a,1\n=b,0\n")) == ["'=a", "=b"]
