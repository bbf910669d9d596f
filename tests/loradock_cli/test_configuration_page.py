from loradock_cli import servers
from tests.support.configuration_page import PAGE, refreshed


def test_the_page_has_every_server_flag_with_its_default():
    page = PAGE.read_text()
    assert page == refreshed(page), "run `python -m tests.support.configuration_page`"
    commands = servers.serve, servers.store, servers.executor, servers.gateway
    assert [flag for command in commands for flag in command.params if f"| `{flag.opts[0]}` |" not in page] == []
