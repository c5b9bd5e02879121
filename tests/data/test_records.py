import pyarrow
import pyarrow.parquet
import pytest

from enginegate.artifacts.datasets import Example, examples_of, read_examples, read_prompts
from enginegate.contract import Chat
from enginegate.errors import InputError
from enginegate.plan.schema import Task

EXAMPLES = [Example("Rain, then sun", "Mixed"), Example("Café\nau lait", "42")]


def saved(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", 'prompt,answer\n"Rain, then sun",Mixed\n"Café\nau lait",42\n', "utf-8"),
        (
            "a.CSV",
            'My data\r\n\r\nArticle; Highlights\r\nRain, then sun;Mixed\r\n;\r\n"Café\r\nau lait";42',
            "utf-8-sig",
        ),
        ("a.tsv", 'id\tanswer\tquestion\n1\tMixed\tRain, then sun\n2\t42\t"Café\nau lait"\n', "utf-16"),
        (
            "a.jsonl",
            '{"Prompt": "Rain, then sun", "answer": "Mixed"}\n\n{"prompt": "Café\\nau lait", "answer": 42}',
            "utf-8",
        ),
        (
            "a.json",
            '[\n{"prompt": "Rain, then sun", "answer": "Mixed"},\n{"prompt": "Café\\nau lait", "answer": 42}\n]',
            "utf-8-sig",
        ),
    ],
    ids=["csv", "spreadsheet", "tsv", "jsonl", "array"],
)
def test_each_way_of_saving_gives_the_same_examples(tmp_path, name, text, encoding):
    assert read_examples(saved(tmp_path, name, text, encoding)) == EXAMPLES


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer\nRain, then sun,Mixed\n", "a.csv:2: more cells than the header"),
        ("a.csv", "prompt,answer\nRain\n", "a.csv:2: 'answer' should be text"),
        ("a.csv", "first,second\na,b\n", "no header row names a prompt"),
        ("a.csv", "prompt,answer\n", "holds no example"),
        ("a.jsonl", '{"prompt": "a", "answer": "b"}\n{"prompt": "a"', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "reply": "b"}', "a.jsonl:1: expected one of answer"),
        ("a.csv", 'prompt,answer\na,b\nc,"d\ne,f\n', "a.csv:3: a quote is never closed"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "a.csv:1: 'answer' appears twice"),
        ("a.jsonl", '\n{"prompt": "a", "answer": "b", "answer": "c"}', "a.jsonl:2: 'answer' appears twice"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": "b"}', "a.jsonl:1: 'prompt' holds half of a surrogate"),
        ("a.json", '[\n{"prompt": "a", "answer": "b"},\n{oops}]', "a.json:3: not valid JSON"),
        ("a.xlsx", "", "not a kind of file"),
    ],
)
def test_a_bad_file_names_its_line_and_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_examples(saved(tmp_path, name, text))


def test_prompts_as_text_a_table_or_json_lines(tmp_path):
    assert read_prompts(saved(tmp_path, "a.csv", "Id;Prompt\n1;One, two\n2;Three")) == ("One, two", "Three")
    assert read_prompts(saved(tmp_path, "joined.txt", "\ufeffOne\n\ufeffTwo")) == ("One", "Two")
    assert read_prompts(saved(tmp_path, "a.txt", "One\r\n\r\nTwo\r\n", "utf-16")) == ("One", "Two")
    lines = '{"prompt": " One\\n"}\n{"messages": [{"role": "User", "content": "Hi"}]}'
    assert read_prompts(saved(tmp_path, "a.jsonl", lines)) == (" One\n", Chat((("user", "Hi"),)))


def test_cnn_dailymail_from_the_models_root_takes_20_of_the_latest_versions_test_split(tmp_path, monkeypatch):
    for version, split in (("1.0.0", "test"), ("3.0.0", "train"), ("3.0.0", "test")):
        folder = tmp_path / "datasets" / "cnn_dailymail" / version
        folder.mkdir(parents=True, exist_ok=True)
        rows = [{"article": f"{version} {split} {n}", "highlights": "h", "id": str(n)} for n in range(30)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}-00000-of-00001.parquet")
    monkeypatch.setenv("LLM_MODELS_ROOT", str(tmp_path))
    examples = examples_of(Task(kind="summarization", data="cnn_dailymail"))
    assert [example.prompt for example in examples] == [f"3.0.0 test {n}" for n in range(20)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.tsv",
            'question\tanswer\n"To be?\tHamlet\nWhere?\tRome\nA 5" nail?\tsteel\n',
            "a.tsv:2: a cell opens",
        ),
        ("a.tsv", 'question\tanswer\n"To be" is from?\tHamlet\n', "a.tsv:2: a cell opens with a quote"),
        ("a.tsv", 'question\tanswer\n"To be\tHamlet\nWhere?\tRome\nA nail of 5"\tsteel\n', "one row of 3 lines"),
        ("a.csv", 'prompt,answer\n"He said \\"no\\" twice",b\n', "a.csv:2: a cell opens with a quote"),
        ("a.csv", "article,question,answer\nIt is in Italy.,Where?,Italy\n", "a.csv:2: 'question' may hold a part"),
        ("a.csv", "Context,question,answer\nIt is in Italy.,Where?,Italy\n", "'context' may hold a part"),
        ("a.csv", "question,A,B,answer\nWhere?,Italy,Spain,A\n", "'a' may hold a part"),
        ("a.jsonl", '{"instruction": "Translate", "input": "Hi", "output": "Salut"}', "'instruction' may hold"),
        ("a.jsonl", '{"question": "Which?", "choices": {"text": ["x", "y"]}, "answer": "x"}', "'choices' may hold"),
        ("a.jsonl", '{"system_prompt": "Be brief", "prompt": "Hi", "answer": "x"}', "'system_prompt' may hold"),
        ("a.csv", "question,A,B,answer\nWhat is 12 / 4?,1,2,B\n", "'a' may hold a part"),
        ("a.tsv", 'question\tanswer\tnotes\n"To be\tHamlet\nHow long is 12"\tfoot', "one row of 2 lines"),
        ("a.csv", "text,summary,target\na,b,c\n", "both 'summary' and 'target' may be the answer"),
        ("a.csv", "prompt,answer,\nRain, then sun,Mixed\n", "a.csv:2: more cells than the header"),
        ("a.csv", "prompt,answer,notes\na,b,\nRain, then sun,Mixed,\n", "a.csv:3: more cells than the header"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', "'answer' should be text, but is NaN"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_examples(saved(tmp_path, name, text))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"system": "Be brief", "messages": [{"role": "user", "content": "Hi"}]}', "'system' may hold"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "x", "tool_calls": [1]}]}', "has 'tool_calls'"),
        ("a.jsonl.txt", '{"prompt": "One"}\n{"prompt": "Two"}', "not plain text"),
        ("a.tab", "id\tprompt\n1\tOne", "not plain text"),
        ("a.txt", '{"id": 1, "question": "One"}', "not plain text"),
        ("a.txt", '["One",\n"Two"]', "not plain text"),
        ("a.txt", "id,prompt,category\n1,One,easy", "not plain text"),
        ("a.tsv", 'prompt\n"To be or\nsecond\nthird 12"', "one row of 3 lines"),
        ("a.csv", "```csv\nprompt\nOne\n```\n", "a Markdown fence"),
        ("a.yaml", "- One\n- Two", "not plain text"),
    ],
)
def test_prompts_that_would_be_sent_in_part_or_with_their_markup_are_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_prompts(saved(tmp_path, name, text))


@pytest.mark.parametrize(
    ("name", "text", "prompt"),
    [
        ("a.jsonl", '{"prompt": "Add: 1 + 0.1", "instruction": "Add", "input": "", "answer": 1.10}', "Add: 1 + 0.1"),
        ("a.tsv", 'question\tanswer\nA 5" nail, or "two"?\t1.10\n', 'A 5" nail, or "two"?'),
        ("a.tsv", 'question\tanswer\n"if a:\n\tb(""c"")" \t1.10\n', 'if a:\n\tb("c")'),
        ("a.jsonl", '{"prompt": "a", "input": NaN, "image": false, "answer": 1.10}', "a"),
        ("a.csv", ",prompt,answer,notes\n0,a,1.10,fine,\n", "a"),
    ],
)
def test_what_has_one_reading_is_read_as_typed(tmp_path, name, text, prompt):
    assert read_examples(saved(tmp_path, name, text)) == [Example(prompt, "1.10")]


def split_of(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"prompt,answer\n{name},a")
    return [example.prompt for example in examples_of(Task(kind="exact_match", data=str(folder)))]


def test_every_part_of_a_split_is_read_in_order(tmp_path):
    parts = ["2.10/test-2.csv", "2.10/test-10.csv"]
    assert split_of(tmp_path, *parts, "2.9/test-1.csv", "2.10/train-1.csv", ".cache/test-3.csv") == parts


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-00000-of-00003.csv", "test-00002-of-00003.csv"], "one of 3 parts, but its folder has 2"),
        (["test.csv", "test_hard.csv"], "more than one test split: test.csv, test_hard.csv"),
        (["algebra/test.csv", "biology/test.csv"], "more than one test split"),
    ],
)
def test_a_split_that_is_not_whole_or_not_one_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        split_of(tmp_path, *names)
