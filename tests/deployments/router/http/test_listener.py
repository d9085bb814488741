"""HTTPS, with certificates that OpenSSL makes."""

import asyncio
import shutil
import ssl
import subprocess

import httpx
import pytest
from starlette.responses import PlainTextResponse

from deployments.cli import main
from deployments.router.http.listener import serve_http, tls_context
from deployments.settings.command_line import parse
from deployments.settings.reading import read_flags
from engine.errors import StartupError
from test_support.server import free_port

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

SERVER = "--ssl-certfile server.crt --ssl-keyfile server.key"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    for name, password in ("server", "-nodes"), ("client", "-nodes"), ("locked", "-passout pass:secret"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 {password} -subj /CN={name}"
        command += f" -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    both = (folder / "server.crt").read_text() + (folder / "server.key").read_text()
    (folder / "both.pem").write_text(both, "utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def launch_of(line):
    return read_flags(parse(["m", f"--port={free_port()}", *line.split()]))[1]


def ask(where, client=None):
    context = ssl.create_default_context(cafile="server.crt")
    if client:
        context.load_cert_chain(f"{client}.crt", f"{client}.key")

    async def exchange():
        serve_http(PlainTextResponse("Hello"), where)
        async with httpx.AsyncClient(verify=context, trust_env=False, timeout=60) as http:
            return (await http.get(where.url)).text

    return asyncio.run(exchange())


@pytest.mark.parametrize("line", [SERVER, "--ssl-certfile both.pem"])
def test_a_client_that_checks_the_certificate_is_answered(line):
    where = launch_of(line)
    assert where.url.startswith("https://")
    assert ask(where) == "Hello"


def test_only_a_client_with_a_trusted_certificate_is_answered():
    line = f"{SERVER} --ssl-ca-certs client.crt --ssl-cert-reqs 2"
    assert ask(launch_of(line), "client") == "Hello"
    for client in None, "server":
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            ask(launch_of(line), client)


def test_the_files_are_found_from_another_folder_and_the_ciphers_are_set(monkeypatch, tmp_path):
    where = launch_of(f"{SERVER} --ssl-ciphers ECDHE-ECDSA-AES256-GCM-SHA384")
    monkeypatch.chdir(tmp_path)
    ciphers = [each["name"] for each in tls_context(where).get_ciphers() if each["protocol"] != "TLSv1.3"]
    assert ciphers == ["ECDHE-ECDSA-AES256-GCM-SHA384"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--ssl-keyfile server.key", "--ssl-keyfile needs --ssl-certfile"),
        (f"{SERVER} --ssl-cert-reqs 2", "--ssl-cert-reqs needs --ssl-ca-certs"),
        ("--ssl-certfile server.crt --ssl-keyfile absent.key", "absent.key cannot be read"),
        ("--ssl-certfile server.key --ssl-keyfile server.crt", "server.key holds no certificate"),
        ("--ssl-certfile server.crt", "server.crt holds no usable private key"),
        ("--ssl-certfile server.crt --ssl-keyfile client.key", "client.key .*KEY_VALUES_MISMATCH"),
        ("--ssl-certfile locked.crt --ssl-keyfile locked.key", "locked.key is encrypted"),
        (f"{SERVER} --ssl-ca-certs client.key", "--ssl-ca-certs .* holds no certificate"),
        (f"{SERVER} --ssl-ciphers none", "--ssl-ciphers none selects no cipher"),
    ],
)
def test_what_cannot_serve_is_named(line, complaint):
    with pytest.raises(StartupError, match=complaint):
        tls_context(launch_of(line))


@pytest.mark.parametrize(
    ("address", "complaint"), [("local", "no usable private key"), ("127.0.0.1:1", "Serve's proxy")]
)
def test_the_command_stops_before_it_starts_anything(address, complaint, capsys, monkeypatch):
    monkeypatch.setattr("deployments.logs.log_to_terminal", lambda: None)
    monkeypatch.setattr("deployments.cli.launch.interrupt_on_signals", lambda: pytest.fail("it went on"))
    assert main(["serve", "m", f"--port={free_port()}", "--ssl-certfile=server.crt", "--address", address]) == 1
    assert complaint in capsys.readouterr().err
