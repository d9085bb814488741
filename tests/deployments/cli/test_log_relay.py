from deployments.cli.log_relay import LogRelay, relaying_logs


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_each_whole_line_is_shown_once_on_the_stream_that_it_was_printed_to(tmp_path, capsys):
    relay = LogRelay(tmp_path)
    append(tmp_path / "worker-a.err", ":actor_name:Worker\nfirst\nsec")
    append(tmp_path / "worker-a.out", "printed\n")
    append(tmp_path / "raylet.out", "Ray's own account\n")
    relay.show_new_lines()
    assert capsys.readouterr() == ("printed\n", "first\n")
    append(tmp_path / "worker-a.err", "ond\n")
    relay.show_new_lines()
    relay.show_new_lines()
    assert capsys.readouterr() == ("", "second\n")


def test_a_rotated_file_is_read_from_its_start(tmp_path, capsys):
    relay = LogRelay(tmp_path)
    for text in "a long line\n", "short\n":
        (tmp_path / "worker-a.err").write_text(text)
        relay.show_new_lines()
    assert capsys.readouterr().err == "a long line\nshort\n"


def test_last_words_are_shown(tmp_path, capsys):
    with relaying_logs(tmp_path):
        (tmp_path / "raylet.err").write_bytes(b"not UTF-8: \xff\n")
    assert capsys.readouterr().err == "not UTF-8: \ufffd\n"
