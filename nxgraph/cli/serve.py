"""`nxgraph serve`."""

import signal
import socket
from typing import Any

import click

from nxgraph.cli.errors import print_line
from nxgraph.cli.loading import loaded
from nxgraph.cli.options import generation_config_option, load_options
from nxgraph.cli.startup import skip_torch
from nxgraph.errors import Error

_SHUTDOWN_SECONDS = 600
_LIMIT = click.IntRange(min=1)


@click.command()
@click.argument("source")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)
@click.option("--name", help="What clients call the model. The default is its Hub id or its folder's name.")
@click.option("--allow-unauthenticated", is_flag=True, help="Let other machines in without an API key.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Without keys, also answer requests for this host name. May be repeated.",
)
@click.option("--max-body-bytes", type=_LIMIT, help="The size of the largest request.")
@click.option("--max-choices", type=_LIMIT, help="The most choices of one request: n times its prompts.")
@click.option("--max-queue", type=_LIMIT, help="The most choices that may be running or waiting.")
@click.option("--client-timeout", type=float, help="Drop a client that stalls for this many seconds.")
@generation_config_option
@load_options
def serve(
    source: str,
    host: str,
    port: int,
    name: str | None,
    allow_unauthenticated: bool,
    allowed_hosts: tuple[str, ...],
    override_generation_config: dict[str, Any] | None,
    **options: Any,
) -> None:
    """Serve SOURCE behind an OpenAI-compatible API.

    NXGRAPH_API_KEY holds the API keys, with commas between them. Without keys, only programs on this
    machine are answered.
    """
    from nxgraph.integrations.server import Limits, access, create_app

    try:
        import uvicorn
    except ImportError:
        raise Error("serving needs uvicorn: pip install 'nxgraph[serve]'") from None

    # Loading can take minutes, so whatever can be refused without the model is refused first.
    given = {limit: options.pop(limit) for limit in Limits.__dataclass_fields__}
    limits = Limits(**{limit: value for limit, value in given.items() if value is not None})
    keys = access.read_keys()
    if not (keys or allow_unauthenticated or access.is_loopback(host)):
        raise Error(
            f"anyone who can reach {host!r} could use the model: set API keys in {access.KEYS_VARIABLE}, "
            "or pass --allow-unauthenticated"
        )
    with _listen(host, port, limits.client_timeout) as listener:
        skip_torch()
        with loaded(source, options, override_generation_config) as model:
            app = create_app(
                model,
                name=name,
                keys=keys,
                allowed_hosts=allowed_hosts,
                allow_unauthenticated=allow_unauthenticated,
                limits=limits,
            )
            config = uvicorn.Config(
                app,
                ws="none",
                log_level="warning",
                access_log=False,  # It would show query strings.
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
            server = uvicorn.Server(config)
            # uvicorn raises the signal again once it has stopped, which would end the process with an error.
            previous = signal.signal(signal.SIGTERM, server.handle_exit)
            try:
                address = f"[{host}]" if ":" in host else host
                print_line(f"serving {app.title} at http://{address}:{listener.getsockname()[1]}/v1")
                server.run([listener])
            finally:
                signal.signal(signal.SIGTERM, previous)


def _listen(host: str, port: int, client_timeout: float) -> socket.socket:
    """Take the port. Clients that connect while the model loads wait until it is ready."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Error(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Closing a connection would wait for ever for a stalled client.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * client_timeout))
    return listener
