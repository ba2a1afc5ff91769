"""How the watchdogs of one job ask each other: one line of JSON each way.

Before MPI has started only those of one host can talk, on sockets that only this user may use. After that
they use TCP, and each line is signed with a secret that the ranks shared through MPI.
"""

import asyncio
import hmac
import json
import os
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

LONGEST_LINE = 2**23
MAX_CONNECTIONS = 400  # well under the usual limit of 1024 open files
SECONDS_TO_ASK = 10.0
Message = dict[str, Any]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Contact(NamedTuple):
    host: str
    addresses: Sequence[str]
    port: int


def sign(message: Message, secret: bytes) -> bytes:
    body = json.dumps(message).encode()
    return hmac.digest(secret, body, "sha256").hex().encode() + b" " + body + b"\n"


def verify(line: bytes, secret: bytes) -> Message:
    signature, _, body = line.rstrip(b"\n").partition(b" ")
    if not hmac.compare_digest(signature, hmac.digest(secret, body, "sha256").hex().encode()):
        raise ValueError("not from this job")
    return json.loads(body)


class Channel:
    def __init__(
        self, job_key: str, rank: int, size: int, answer: Callable[[Message], Awaitable[Any]]
    ) -> None:
        self.rank, self.size = rank, size
        self.contacts: list[Contact] = []
        self._job_key, self._answer = job_key, answer
        self._secret = b""
        self.connected = asyncio.Event()
        self._routes: dict[int, str] = {}
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)

    async def listen_on_host(self) -> None:
        if self._job_key and self.size != 1:
            with suppress(OSError):  # a sandbox may forbid it
                await asyncio.start_unix_server(self._serve, self._local_name(self.rank), limit=LONGEST_LINE)

    async def listen(self, everywhere: bool) -> int:
        address = "0.0.0.0" if everywhere else "127.0.0.1"
        server = await asyncio.start_server(self._serve, address, 0, limit=LONGEST_LINE, backlog=1024)
        return server.sockets[0].getsockname()[1]

    def connect(self, rank: int, contacts: Iterable[Sequence[Any]], secret: str) -> None:
        self.contacts = [Contact(*contact) for contact in contacts]
        self.rank, self.size, self._secret = rank, len(self.contacts), secret.encode()
        self.connected.set()

    async def ask(self, rank: int, question: Message, seconds: float) -> Any:
        """Return that watchdog's answer, or None if it gives none in time."""
        if rank == self.rank:
            return await self._answer(question)
        async with self._slots:
            with suppress(OSError, ValueError, TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._ask_peer(rank, question)
        return None

    async def ask_all(
        self, question: Message, seconds: float, ranks: Iterable[int] | None = None
    ) -> dict[int, Any]:
        """Return the answers that come in time, by rank."""
        # A launcher that does not tell the job's size leaves only a guess at the ranks on this host.
        asked = list(range(self.size or self.rank + 64) if ranks is None else ranks)
        answers = await asyncio.gather(*(self.ask(rank, question, seconds) for rank in asked))
        return {rank: answer for rank, answer in zip(asked, answers, strict=True) if answer is not None}

    async def _ask_peer(self, rank: int, question: Message) -> Any:
        if not self.contacts:
            streams = await asyncio.open_unix_connection(self._local_name(rank), limit=LONGEST_LINE)
            return await self._exchange(streams, rank, question)
        addresses = [self._routes[rank]] if rank in self._routes else self.contacts[rank].addresses
        attempts = [asyncio.create_task(self._try(rank, address, question)) for address in addresses]
        try:
            for attempt in asyncio.as_completed(attempts):
                answer = await attempt
                if answer is not None:
                    return answer
        finally:
            for task in attempts:
                task.cancel()
        return None

    async def _try(self, rank: int, address: str, question: Message) -> Any:
        with suppress(OSError, ValueError):
            streams = await asyncio.open_connection(address, self.contacts[rank].port, limit=LONGEST_LINE)
            answer = await self._exchange(streams, rank, question)
            self._routes[rank] = address
            return answer
        return None

    async def _exchange(self, streams: Streams, rank: int, question: Message) -> Any:
        reader, writer = streams
        with closing(writer):
            secret, nonce = await self._secret_for(writer), secrets.token_hex(8)
            writer.write(sign({"to": rank, "nonce": nonce, "question": question}, secret))
            reply = verify(await reader.readline(), secret)
            return reply.get("answer") if reply["nonce"] == nonce else None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, TimeoutError):
            async with asyncio.timeout(SECONDS_TO_ASK):
                secret = await self._secret_for(writer)
                request = verify(await reader.readline(), secret)
            if request["to"] == self.rank:
                answer = await self._answer(request["question"])
                writer.write(sign({"nonce": request["nonce"], "answer": answer}, secret))
                await writer.drain()

    async def _secret_for(self, writer: asyncio.StreamWriter) -> bytes:
        connection = writer.get_extra_info("socket")
        if connection.family != socket.AF_UNIX:
            await self.connected.wait()
            return self._secret
        _, user, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            raise ValueError("another user's process")
        return b""

    def _local_name(self, rank: int) -> str:
        return f"\0tfglow-{os.geteuid()}-{self._job_key}-{rank}"
