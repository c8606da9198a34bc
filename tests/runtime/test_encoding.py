import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.runtime.encoding import MixedEncodings, text_encoding

WESTERN = 'system_prompt = "Réponds brièvement, s’il te plaît. It costs £5."\n'
JAPANESE = 'system_prompt = "日本語で短く答えてください。"\n'


def decode(data):
    return data.decode(text_encoding(data))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        (WESTERN, "cp1252"),
        (JAPANESE, "shift_jis"),
        ("请用中文简短地回答这个问题。\n", "gbk"),
        ("한국어로 짧게 대답해 주세요.\n", "cp949"),
        ("Отвечай коротко и по-русски.\n", "cp1251"),
    ],
)
def test_text_is_decoded_however_it_was_saved(text, encoding):
    assert decode(text.encode(encoding)) == text


@settings(deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_valid_utf8_is_never_taken_for_another_encoding(text):
    assert decode(text.encode()) == text


def test_markup_in_the_text_does_not_decide_its_encoding():
    text = '<meta charset="windows-1252"> café'
    assert decode(text.encode()) == text


@pytest.mark.parametrize(("text", "encoding"), [(WESTERN, "utf-8"), (WESTERN, "cp1252"), (JAPANESE, "shift_jis")])
def test_first_character_that_is_not_ascii_may_come_late(text, encoding):
    text = "# A comment.\n" * 100_000 + text
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
@pytest.mark.parametrize("shift", range(3))
def test_sample_may_end_inside_a_character(encoding, shift):
    text = " " * shift + "日本語で短く答えてください。" * 10_000
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_utf8_beside_other_bytes_is_refused_with_the_line(ending):
    data = ending.join([b"plain", "café".encode(), "café".encode("cp1252"), b""])
    with pytest.raises(MixedEncodings, match="line 3"):
        text_encoding(data)
