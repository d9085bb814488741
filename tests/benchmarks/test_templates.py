from benchmarks import templates
from test_support.models import CHATML

CALLING = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "{{ '<tool_call>\\n' + c.function | tojson + '\\n</tool_call>' }}{% endfor %};{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def test_each_template_gets_its_verdicts(tmp_path, capsys):
    sources = {"calling": CALLING, "other": CALLING.replace("c.function", "[c.function]"), "plain": CHATML}
    for name, source in (sources | {"mute": "{{ 1 }}"}).items():
        (tmp_path / f"{name}.jinja").write_text(source)
    assert templates.main([str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert "| calling | hermes | yes | yes | yes | yes | yes | yes | yes |" in report
    assert "| other | hermes | yes | yes | yes | yes | yes | no | no |" in report
    assert "| plain | generic | no | yes | yes | yes | no | no | no |" in report
    assert "Of 4 templates, 3 render" in report
