"""What a browser sends for another site's page gets nothing from a server without a key."""

import socket

import pytest

from tests.e2e.namespaces import Machine
from tests.support.http_client import web_client
from tests.support.processes import Server, run

PAGE = "https://app.example"


def status(server, host=None, origin=None, **headers):
    """Of a request that a page may send without asking first."""
    headers |= {"Content-Type": "text/plain", "Host": host, "Origin": origin}
    headers = {name: value for name, value in headers.items() if value}
    with web_client(server) as web:
        return web.post("/tokenize", content='{"prompt": "a"}', headers=headers).status_code


def test_by_default_only_the_servers_own_page_and_names(dummy):
    with Server(*dummy) as server, web_client(server) as web:
        assert status(server, origin=server.url) == 200
        for origin in [PAGE, "null", "http://127.0.0.1:1", f"{server.url}.example"]:
            assert status(server, origin=origin) == 403
        for host in ["LocalHost.:80", "a.localhost", "[::1]:80", "10.1.2.3", socket.gethostname()]:
            assert status(server, host) == status(server, host, f"http://{host}") == 200
        for host in ["site.example:80", "localhost.example", "127.0.0.1.example", "alocalhost"]:
            assert status(server, host) == status(server, host, f"http://{host}") == 403
        for path in ["/", "/metrics", "/v1/cluster"]:
            reply = web.get(path, headers={"Host": "site.example"})
            assert (reply.status_code, "--allowed-hosts" in reply.text) == (403, True)
        assert "--allowed-origins" in web.get("/live", headers={"Origin": PAGE}).text


def test_flags_allow_an_origin_and_a_name(dummy):
    with Server(*dummy, "--allowed-origins", PAGE, "--allowed-hosts", "a,LLM.example") as server:
        assert status(server, origin=PAGE) == status(server, "llm.example:443", PAGE) == 200
        assert status(server, "llm.example", "https://llm.example") == 200
        assert status(server, "site.example", PAGE) == status(server, origin=f"{PAGE}.org") == 403
    assert "without a port" in run("serve", "absent", "--allowed-hosts", "a:80", status=2).stderr


def test_a_key_admits_from_anywhere(dummy):
    with Server(*dummy, "--api-key", "k") as server:
        assert status(server, "site.example", PAGE, Authorization="Bearer k") == 200
        assert status(server, "site.example", PAGE) == 401


@pytest.mark.parametrize("listed", [False, True])
def test_on_a_network_programs_may_use_any_name_unless_names_are_listed(dummy, listed):
    flags = ["--host", "0.0.0.0"] + listed * ["--allowed-hosts", "coordinator"]
    with Machine("alone") as machine, Server(*dummy, *flags, prefix=machine.prefix) as server:
        url = server.url.replace("0.0.0.0", "127.0.0.1")

        def scrape(*headers):
            curl = ["curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
            return int(machine.run(*curl, *(f"-H{one}" for one in headers), f"{url}/metrics"))

        assert scrape("Host: coordinator:8000") == 200
        assert scrape("Host: site.example") == (403 if listed else 200)
        assert scrape("Host: site.example", "Origin: http://site.example") == 403
