"""Prompt files, as different programs save them."""

import pytest

from tokenjet.cli.prompt_file import read_prompts
from tokenjet.core.errors import RequestError


def read(tmp_path, data, name="prompts.txt", encoding=None):
    path = tmp_path / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return [(line.number, line.fields["prompt"]) for line in read_prompts(path, encoding)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_any_encoding_and_line_end_gives_the_same_prompts(tmp_path, mark, encoding, end):
    expected = [(1, "Café [b] "), (4, "聪明\u2028more")]
    for lines in (
        ["Café [b] ", "", " \t", "聪明\u2028more", ""],
        ['{"prompt": "Café [b] "}', "", " ", '\ufeff{"prompt": "聪明\u2028more", "seed": null}'],
    ):
        assert read(tmp_path, (mark + end.join(lines)).encode(encoding)) == expected


def test_text_that_looks_a_little_like_json_stays_text(tmp_path):
    lines = ["[INST] Hi", '{"name": "', '"Quoted"', 'Explain {"prompt": 1}']
    assert read(tmp_path, "\n".join(lines)) == list(enumerate(lines, 1))


def test_another_encoding_is_named_by_the_user_and_not_guessed(tmp_path):
    data = "one\r\ncafé\r\n".encode("cp1252")
    with pytest.raises(RequestError, match=r"line 2: .*--encoding"):
        read(tmp_path, data)
    assert read(tmp_path, data, encoding="cp1252") == [(1, "one"), (2, "café")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "not JSON"),
        ('{"text": "a"}', "has text"),
        ('{"prompt": "a", "messages": []}', "exactly one"),
        ('{"prompt": [1]}', "prompt_token_ids"),
        ("[1]", "one object"),
        ('{"prompt": "a", "top_p": Infinity}', "top_p"),
        ('{"prompt": "a", "structured_outputs": {"schema": {}}}', "regex"),
        ("[" * 100_000, "nests"),
    ],
    ids=range(8),
)
def test_each_bad_line_is_named_by_number(tmp_path, line, message):
    with pytest.raises(RequestError, match=f"line 3: .*{message}.*\n.*line 4: "):
        read(tmp_path, f'"good"\n\n{line}\n{line}', "prompts.jsonl")


@pytest.mark.parametrize(
    ("data", "message"),
    [("\n \n", "no prompts"), ('[\n  {"prompt": "a"}\n]', "one object on each line")],
)
def test_a_file_of_the_wrong_kind_is_refused_whole(tmp_path, data, message):
    with pytest.raises(RequestError, match=message):
        read(tmp_path, data, "prompts.json")
