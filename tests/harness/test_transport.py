"""Proxies and certificates, for all clients at once."""

import ssl
import subprocess

import pytest
from aiohttp import web
from yarl import URL

from ragen_tasks.remote import transport
from ragen_tasks.remote.retries import TransientError
from ragen_tasks.utils.threads import run_blocking
from support.chat_server import Raw, serve


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "requests_ca_bundle", "curl_ca_bundle"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    transport._route.cache_clear()
    yield
    transport._route.cache_clear()


def send(url, **options):
    return run_blocking(transport.Transport(10, "timeout", **options).send(URL(url), {}))


def test_a_proxy_gets_all_but_loopback_and_the_networks_of_no_proxy(monkeypatch):
    with serve(lambda body: Raw(200, "proxy")) as proxy, serve(lambda body: Raw(200, "direct")) as near:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("NO_PROXY", "192.0.2.0/24")
        assert [send(url).text for url in ("http://model.invalid/v1", near.url)] == ["proxy", "direct"]
        assert transport.route(URL("http://192.0.2.7"))["proxy"] is None


def test_a_password_in_the_address_replaces_the_key():
    with serve(lambda body: Raw(200, "")) as server:
        send(server.url.replace("//", "//me:pw@"), headers={"Authorization": "Bearer key"})
    assert "Basic bWU6cHc=" in server.heads[0] and "Bearer" not in server.heads[0]


def test_a_certificate_is_checked_against_the_named_authority(tmp_path, monkeypatch):
    certificate, key = str(tmp_path / "own.pem"), str(tmp_path / "own.key")
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def answer(request):
        return web.Response(text="secure")

    async def start():
        runner = web.ServerRunner(web.Server(answer))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        return runner

    runner = run_blocking(start())
    url = f"https://127.0.0.1:{runner.addresses[0][1]}"
    try:
        with pytest.raises(TransientError, match="Certificate"):
            send(url)
        assert send(url, verify=certificate).text == send(url, verify=False).text == "secure"
        transport._route.cache_clear()
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
        assert send(url).text == "secure"
    finally:
        run_blocking(runner.cleanup())
