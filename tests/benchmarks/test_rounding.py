"""The benchmark of rounding, against a stand-in for llama-perplexity that reads the reference as that does."""

import json
import re
import sys

import numpy as np
import pytest
import torch

from benchmarks import rounding
from test_support.models import write_tiny_model

PEER = """\
import sys
assert open(sys.argv[sys.argv.index("--kl-divergence-base") + 1], "rb").read(8) == b"_logits_"
mean = open(sys.argv[2]).read().strip()
print(f"Mean    KLD: {mean} ± 0.1\\nMedian  KLD: 0.2\\nSame top p: 90.0 ± 1.0 %")
"""


def test_the_reference_keeps_every_logprob_that_counts(tmp_path):
    texts, reference = [[1, 2, 3, 4, 5, 6]] * 2, (torch.randn(4, 101) * 6).log_softmax(-1)
    rounding.write_reference(path := tmp_path / "reference", texts, reference)
    header = np.fromfile(path, np.int32, 15, offset=8)
    rows = np.fromfile(path, [("step", "f4"), ("floor", "f4"), ("steps", "u2", 102)], offset=8 + header.nbytes)
    assert header.tolist() == [6, 101, 2, *texts[0], *texts[1]]
    read = rows["steps"][:, :101] * rows["step"][:, None] + rows["floor"][:, None]
    np.testing.assert_allclose(read, reference.clamp(min=-17), atol=2e-4)


@pytest.mark.parametrize(("theirs", "status"), [(5.0, 0), (1e-9, 1)])
def test_the_status_tells_whether_the_peer_is_matched(tmp_path, capsys, theirs, status):
    folder, program, gguf = write_tiny_model(tmp_path / "model"), tmp_path / "peer", tmp_path / "tiny-Q4_K_M.gguf"
    program.write_text(f"#!{sys.executable}\n{PEER}")
    program.chmod(0o755)
    gguf.write_text(str(theirs).ljust(10**6))
    requests = tmp_path / "requests.jsonl"
    requests.write_text("\n".join(json.dumps({"messages": [{"role": "user", "content": each}]}) for each in "abcdef"))
    words = folder, "--llama-perplexity", program, "--gguf", gguf, "--requests", requests, "--threads", 1
    assert rounding.main([*map(str, words), "--length", "80"]) == status
    eight, four = map(float, re.findall(r"\| int\d \| \d+ \| (\S+)", capsys.readouterr().out))
    assert 0 < eight < four
