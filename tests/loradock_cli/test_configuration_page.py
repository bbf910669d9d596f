import re

from loradock_cli import servers
from loradock_cli.servers import gateway, serve
from tests.support.configuration_page import PAGE, refreshed


def test_the_page_has_every_server_flag_with_its_default():
    page = PAGE.read_text()
    assert page == refreshed(page), "run `python -m tests.support.configuration_page`"
    commands = servers.serve, servers.store, servers.executor, servers.gateway
    assert [flag for command in commands for flag in command.params if f"| `{flag.opts[0]}` |" not in page] == []


def test_the_page_for_vllms_users_names_only_flags_that_exist():
    rows = re.findall(r"^\|[^|]*\|([^|]*)\|.*\|$", PAGE.with_name("vllm.md").read_text(), re.MULTILINE)
    named = {flag for row in rows for flag in re.findall(r"--[a-z][a-z-]+", row)}
    options = [*serve.params, *gateway.params]
    assert len(named) > 15 and named <= {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
