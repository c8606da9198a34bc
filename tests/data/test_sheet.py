"""The CSV file in which people label pairs of replies."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.data import sheet


@given(st.text())
def test_any_text_comes_back_from_a_sheet(text):
    assert sheet.unescape_cell(sheet.escape_cell(text)) == text


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-3", "@x", "\t=1", "007", "1/2", "TRUE", "May 5", "'tis", "$5"])
def test_cell_that_a_spreadsheet_would_convert_is_text(text):
    data = sheet.written([{"prompt": text, "reply_a": text, "reply_b": "Plain."}])
    assert list(csv.reader(io.StringIO(data.decode("utf-8-sig"))))[1] == [f"'{text}", f"'{text}", "Plain.", ""]
