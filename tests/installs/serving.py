"""Serves a model from an installed forerun with both commands: `python -m tests.installs.serving ENVIRONMENT MODEL`."""

import contextlib
import io
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import psutil
import yaml

from forerun_kernels.cpu.extension import NAME, instruction_sets
from test_support import server as servers


def main(environment, model):
    (packages,) = environment.glob("lib/python*/site-packages")
    versions = {each.name: each.version for each in metadata.distributions(path=[str(packages)])}
    (ours,) = metadata.distributions(name="forerun", path=[str(packages)])
    assert not [file for file in ours.files if file.parts[0] == "kernels"], "that name is another package's"

    config = yaml.safe_load((packages / "deployments/serve.yaml").read_text())
    port = config["http_options"]["port"] = servers.free_port()
    config["applications"][0]["args"]["model"] = str(model)
    (model.parent / "serve.yaml").write_text(yaml.safe_dump(config))

    with mock.patch.object(servers, "SCRIPTS", environment / "bin"), logs_on_failure():
        with servers.forerun_serve(model, cwd=model.parent) as server:
            first = answer(server, packages)
            bench = ["bench", "--url", server.url, "--workload=chat", "--num-prompts=1", "--max-tokens=8"]
            subprocess.run([environment / "bin/forerun", *bench], check=True, stdout=subprocess.DEVNULL)
        with servers.serve_run(model.parent / "serve.yaml", port=port, cwd=model.parent) as server:
            assert answer(server, packages) == first
    beside = ", ".join(
        f"{name} {versions[name]}" for name in ("torch", "transformers", "kernels", "ray") if name in versions
    )
    print(f"Both commands answered on the {instruction_sets()[0]} kernels, with {beside}.")


def answer(server, packages):
    reply = server.wait_ready().openai.chat.completions.create(
        model=server.openai.models.list().data[0].id,
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=16,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    assert reply.usage.completion_tokens == 16
    assert extension_folders(server) == {packages.resolve()}
    servers.wait_until(lambda: "Kernels: " in server.output)
    assert instruction_sets()[0] in server.output.partition("Kernels: ")[2].splitlines()[0]
    return reply.choices[0].message.content


def extension_folders(server):
    """Where the server's processes have loaded the C++ kernels from."""
    folders = set()
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            folders |= {Path(each.path).parent for each in process.memory_maps() if NAME in each.path}
    return folders


@contextlib.contextmanager
def logs_on_failure():
    log = io.StringIO()
    try:
        with contextlib.redirect_stdout(log):
            yield
    except Exception:
        print(log.getvalue())
        raise


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
