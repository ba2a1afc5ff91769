"""Serve a web page with sliders."""

import signal
import threading
from contextlib import suppress

from tfglow.cli import _options as options
from tfglow.demo.actions import Actions
from tfglow.demo.server import Server
from tfglow.system.progress import tell


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    text = "from `tfglow attributes`: a slider for each; may be repeated"
    options.add_path(parser, "--attributes", "FILE", text, action="append")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    options.add_whole(parser, "--port", least=0, default=7860, help="0 takes any free one")
    options.add_shared(parser, "--fit", "--any_model")


def run(args: options.Args) -> None:
    with Server(args.host, args.port) as server:
        glow, attributes = options.load_model(args), None
        if args.attributes:
            attributes = options.read_attributes(args.attributes, glow, args.any_model)
        if not server.is_loopback:
            tell("warning: the token and the pictures cross the network unencrypted; use an SSH tunnel")
        with server.serving(Actions(glow, attributes, args.fit)):
            print(f"The demo is at {server.url} (Ctrl-C ends it)", flush=True)
            wait_for_the_end()


def wait_for_the_end() -> None:
    """Block until Ctrl-C or SIGTERM. Either ends the command with status 0."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
