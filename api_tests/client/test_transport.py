import sys

import httpx
import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.histories import BAD, GOOD
from api_tests.support.service import find_free_ports


@pytest.mark.parametrize(
    "variables",
    [
        {"ALL_PROXY": "socks5://127.0.0.1:9"},
        {"HTTPS_PROXY": "ftp://127.0.0.1:9"},
        {"SSL_CERT_FILE": "/absent.pem"},
    ],
)
def test_a_client_that_cannot_be_set_up_is_not_a_failed_gate(variables, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setattr(httpx.Client, "send", lambda *_, **__: pytest.fail("it sent a request"))
    env = variables | {"NO_PROXY": "", "no_proxy": ""}
    env |= {name.lower(): value for name, value in variables.items()}
    result = run_cli("datasets", "--url", "https://evalsvc.invalid", env=env)
    assert (result.exit_code, "could not be set up" in result.stderr) == (3, True)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_loopback_never_goes_through_a_proxy(service, dataset, scheme):
    proxy = f"{scheme}://127.0.0.1:{find_free_ports(1)[0]}"
    env = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), proxy)
    env |= {"NO_PROXY": "", "no_proxy": ""}
    assert dataset in run_cli("datasets", "--url", service.url, env=env).stdout


def test_client_ignores_unknown_response_fields(history, client, monkeypatch):
    def add_unknown_fields(value, name=None):
        if isinstance(value, list):
            return [add_unknown_fields(each) for each in value]
        is_mapping = name in ("summary", "summary_caps", "area_ranges", "metadata", "thresholds")
        if not isinstance(value, dict) or is_mapping:
            return value
        return {key: add_unknown_fields(each, key) for key, each in value.items()} | {"novel": [1]}

    def call_endpoints():
        report = client.evaluate(history.dataset, GOOD, include=["operating_point"])
        return report, client.run(gate.run), client.gate(gate.run, "main"), [*client.datasets()]

    history.submit_run(GOOD, "main", "a")
    gate = history.submit_and_gate(BAD, "pr:1", "b")
    expected, send = call_endpoints(), httpx.Client.send
    monkeypatch.setattr(
        httpx.Client,
        "send",
        lambda *arguments, **keywords: httpx.Response(
            200, json=add_unknown_fields(send(*arguments, **keywords).json())
        ),
    )
    assert call_endpoints() == expected
    with pytest.raises(evalsvc.InputError, match="Unknown option"):
        client.evaluate(history.dataset, GOOD, novel=1)
