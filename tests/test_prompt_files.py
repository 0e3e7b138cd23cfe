"""Files of prompts, as people save them."""

import json

import pytest
from support.commands import run

from vllm_ssd.measure import prompts

PAIR = ["--model", "no/target", "--draft", "no/draft"]
TEXTS = ["Où est Paris?", "2 + 2, in {braces}\u2028and more", "Third"]
LINES = {
    "prompts.txt": TEXTS,
    "prompts": [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS],
    "prompts.jsonl": [
        json.dumps({"messages": [{"role": "user", "content": TEXTS[0]}]}),
        json.dumps({"turns": [TEXTS[1], "A second turn"]}),
        json.dumps({"question": TEXTS[2], "answer": "3"}),
    ],
    "lines.txt": [f'{{ "prompt": {json.dumps(text)} }}' for text in TEXTS],
    "array.json": json.dumps(TEXTS, indent=1).split("\n"),
    "array.txt": json.dumps([{"prompt": text} for text in TEXTS], indent=1).split("\n"),
    "commas.csv": ["id,prompt", *(f'{n},"{text}"' for n, text in enumerate(TEXTS))],
    "alone.csv": ["prompt", *(f'"{text}"' for text in TEXTS)],
    "titled.csv": ["My prompts;", ";", "Prompt ;note", *(f"{t};" for t in TEXTS), ";"],
    "tabs.tsv": ["question\tanswer", *(f"{text}\t3" for text in TEXTS)],
}


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n \n", ""), ("", "\r", "")],
)
def test_files_as_people_save_them(tmp_path, name, start, between, end):
    (tmp_path / name).write_bytes((start + between.join(LINES[name]) + end).encode())
    expected = [[{"role": "user", "content": text}] for text in TEXTS]
    assert prompts.load(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not one whole JSON object"),
        (b'{"text": "a"}', "not an object with one of the keys"),
        (b"[1]", "not an object"),
        (b'{"prompt": 3}', "'prompt' holds no text"),
        (b'{"turns": []}', "'turns' holds no text"),
        (b'{"messages": [{"role": "user"}]}', "'messages' must list"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud800"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_before_any_model_is_sought(tmp_path, capsys, line, cause):
    (path := tmp_path / "p.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    code, said = run(capsys, "bench", *PAIR, "--prompts", path)
    assert code == 1 and f"line 3: {cause}" in said


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt,n\r\n"Say ""hi""\r\n\r\ntwice",1', ['Say "hi"\n\ntwice']),
        ("a.txt", "n\tprompt\n1\tOne, two", ["One, two"]),
        ("a.csv", "First\nSecond", ["First", "Second"]),
        ("a.txt", "[INST] Hi\nprompt\na, b", ["[INST] Hi", "prompt", "a, b"]),
    ],
)
def test_what_could_be_taken_for_another_form(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert [chat[0]["content"] for chat in prompts.load(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"id,text\n1,Hi", "line 1: a table with no column named prompt"),
        ("a.csv", b"prompt\nOne, two", "line 2: more cells than columns"),
        ("a.csv", b'prompt\n"Cut', "line 2: unexpected end"),
        ("a.csv", b"id,prompt\n1,Hi\n2", "line 3: 'prompt' holds no text"),
        ("a.csv", b"prompt,prompt\na,b", "line 1: there must be one column"),
        ("a.json", b'[\n"a",\n', "line 2: not one whole JSON array"),
        ("a.json", b'["a", 3]', "item 2: not an object"),
        ("a.txt", b'Title\n{"prompt": "a"}', "line 2: JSON among lines of text"),
        (
            "a.txt",
            "Hi".encode("utf-16-le"),
            "line 1: not UTF-8 text, since it has a NUL",
        ),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}, {cause}"):
        prompts.load(tmp_path / name)
