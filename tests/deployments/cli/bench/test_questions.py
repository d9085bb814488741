import gzip
from collections import Counter

import pytest

from deployments.cli.bench.errors import BenchError
from deployments.cli.bench.json_lines import read_lines
from deployments.cli.bench.questions import MT_BENCH, Question, holds_questions, read_questions, sample_questions
from deployments.cli.bench.workloads import read_conversations

TEXT = (
    '{"question_id": 1, "category": "math", "turns": ["Halve 6.", " And again?\\n"], "reference": ["3", "1.5"]}\n'
    '{"question_id": 2, "category": "translation", "turns": ["In English: Grüß\u2028dich"], "reference": null}\n'
)
PACKED = gzip.compress(TEXT.encode())
SIZES = dict.fromkeys(sorted(MT_BENCH), 10) | dict.fromkeys(["translation", "summarization", "qa", "sums", "rag"], 80)
QUESTIONS = [Question(category, (str(number),)) for category, size in SIZES.items() for number in range(size)]


@pytest.mark.parametrize(("name", "pack"), [("q.jsonl", bytes), ("q.jsonl.gz", gzip.compress), ("Q.GZ", gzip.compress)])
@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n\r\n")], ids=["clean", "windows"])
def test_a_file_is_read_plain_or_gzipped(tmp_path, name, pack, text):
    (tmp_path / name).write_bytes(pack(text.encode()))
    assert read_questions(tmp_path / name) == [
        Question("math", ("Halve 6.", " And again?\n")),
        Question("translation", ("In English: Grüß\u2028dich",)),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(PACKED[:-20], "cannot be unpacked: Compressed file ended", id="truncated"),
        pytest.param(PACKED[:10] + b"\xff" * 30, "cannot be unpacked: Error -3", id="damaged"),
        pytest.param(TEXT.encode(), "cannot be unpacked: Not a gzipped file", id="plain"),
        pytest.param(gzip.compress(TEXT.encode("utf-16")), "does not unpack to UTF-8", id="utf-16"),
        pytest.param(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer", id="pointer"),
        pytest.param(b"", "holds no requests", id="empty"),
    ],
)
def test_a_broken_archive_is_named(tmp_path, content, cause):
    (tmp_path / "q.gz").write_bytes(content)
    with pytest.raises(BenchError, match=f"q.gz .*{cause}"):
        read_questions(tmp_path / "q.gz")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[]", "a question is a JSON object"),
        ('{"prompt": "a"}', "a question is a JSON object"),
        ('{"turns": ["a"]}', "a question is a JSON object with `category`"),
        ('{"category": null, "turns": ["a"]}', "`category` must be a name"),
        ('{"category": "\\ud83d", "turns": ["a"]}', "`category` must be a name"),
        ('{"category": "qa", "turns": "abc"}', "`turns` must be a list"),
        ('{"category": "qa", "turns": []}', "`turns` must be a list"),
        ('{"category": "qa", "turns": ["a", " "]}', "turn 2 is empty"),
        ('{"category": "qa", "turns": [{"content": "a"}]}', "turn 1 is empty, or is not a string"),
    ],
)
def test_a_line_that_is_no_question_is_named(tmp_path, line, cause):
    (tmp_path / "q").write_text(TEXT + line, "utf-8")
    with pytest.raises(BenchError, match=f"line 3: {cause}"):
        read_questions(tmp_path / "q")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"turns": ["a"]}', True),
        ('{"question_id": 1, "text": "a"}', True),
        ('{"prompt": "a", "category": "qa", "turns": 1}', False),
        ('{"question_id": 1, "body": {"messages": []}}', False),
        ('["turns"]', False),
    ],
)
def test_a_request_is_never_taken_for_a_question(tmp_path, line, expected):
    (tmp_path / "q").write_text(line)
    assert holds_questions(read_lines(tmp_path / "q")) == expected


def test_questions_given_as_conversations_are_sent_to_the_right_flag(tmp_path):
    (tmp_path / "q").write_text(TEXT, "utf-8")
    with pytest.raises(BenchError, match="go to --file"):
        read_conversations(tmp_path / "q")


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_covers_the_tasks_then_the_categories_and_then_keeps_their_proportions(seed):
    def drawn(count):
        return Counter(question.category for question in sample_questions(QUESTIONS, count, seed))

    assert drawn(6).keys() > SIZES.keys() - MT_BENCH
    assert drawn(13) == dict.fromkeys(SIZES, 1)
    for tenths in 1, 2, 7:
        assert drawn(48 * tenths) == {category: size * tenths // 10 for category, size in SIZES.items()}


def test_a_sample_follows_its_seed_and_begins_every_larger_one():
    whole = sample_questions(QUESTIONS, len(QUESTIONS), seed=1)
    assert Counter(whole) == Counter(QUESTIONS)
    assert sample_questions(QUESTIONS, 20, seed=1) == whole[:20]
    assert len(set(sample_questions(QUESTIONS, 20, seed=2)) & set(whole[:20])) < 10


@pytest.mark.parametrize("count", [-1, 481])
def test_a_sample_that_cannot_be_drawn_is_refused(count):
    with pytest.raises(BenchError, match=f"Cannot draw {count} of 480"):
        sample_questions(QUESTIONS, count)
