"""The connections from rank 0 to each other rank. Only small, plain messages travel on them."""

import contextlib
import pickle
import secrets
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 300.0  # for a process to start, on a machine that may be busy
_HANDSHAKE_SECONDS = 10.0


class RankLost(Exception):
    """A rank has died, or missed a deadline. The others cannot go on."""


class Invitation(NamedTuple):
    """Messages are pickled, so each end first proves that it has the secret."""

    host: str
    port: int
    secret: bytes
    size: int
    deadline_seconds: float


class Peers:
    """One rank's connections. By default it is the only rank, and has none."""

    def __init__(self, rank: int = 0, size: int = 1, host: str = "", lines: Sequence[Connection] = ()) -> None:
        self.rank = rank
        self.size = size
        self.host = host
        self._lines = lines  # on rank 0 to the others in order, and on those to rank 0

    def broadcast(self, message: object) -> None:
        """On rank 0. None stands for a roll call."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for index, line in enumerate(self._lines):
            with self._watching(index):
                line.send_bytes(data)

    def next_message(self) -> Any:
        """On the other ranks. Waits for any time, answering roll calls. Raises `RankLost` once rank 0 has gone."""
        while (message := self._receive(0, patient=True)) is None:
            self.exchange(None, patient=False)
        return message

    def call_roll(self) -> None:
        """On rank 0, while the others idle. Raises `RankLost` unless each answers within the deadline."""
        self.broadcast(None)
        self.exchange(None, patient=False)

    def exchange(self, value: T, patient: bool = True) -> list[T]:
        """Every rank's value, on every rank. Patience is for start-up, where one rank may load far longer."""
        if self.rank == 0:
            values = [value, *(self._receive(index, patient) for index in range(len(self._lines)))]
            self.broadcast(values)
            return values
        with self._watching(0):
            self._lines[0].send(value)
        return list(self._receive(0, patient))

    def close(self) -> None:
        for line in self._lines:
            line.close()

    def _receive(self, index: int, patient: bool) -> Any:
        with self._watching(index):
            if patient:
                self._lines[index].poll(None)
            return self._lines[index].recv()

    @contextlib.contextmanager
    def _watching(self, index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            fate = "did not answer within --step-timeout" if isinstance(error, BlockingIOError) else "has gone"
            raise RankLost(f"Rank {0 if self.rank else index + 1} {fate}.") from error


class Reception:
    """Where rank 0 waits for the others, which it calls by giving them its `invitation`."""

    def __init__(self, host: str, size: int, deadline_seconds: float) -> None:
        self._listener = listen(host)
        port = self._listener.getsockname()[1]
        self.invitation = Invitation(host, port, secrets.token_bytes(32), size, deadline_seconds)

    def admit(self) -> Peers:
        invitation, lines = self.invitation, dict[int, Connection]()
        give_up = time.monotonic() + _JOIN_SECONDS
        with self._listener:
            while len(lines) < invitation.size - 1:
                if (seconds := give_up - time.monotonic()) <= 0:
                    raise RankLost(f"Only {len(lines) + 1} of {invitation.size} ranks have started.")
                self._listener.settimeout(seconds)
                with contextlib.suppress(OSError, EOFError, AuthenticationError):  # nobody came, or a stranger
                    line = _line(self._listener.accept()[0], _HANDSHAKE_SECONDS)
                    deliver_challenge(line, invitation.secret)
                    answer_challenge(line, invitation.secret)
                    lines[line.recv()] = line
                    _set_deadline(line, invitation.deadline_seconds)
        return Peers(0, invitation.size, invitation.host, [lines[rank] for rank in sorted(lines)])


def join(invitation: Invitation, rank: int, host: str) -> Peers:
    """`host` is this rank's own address."""
    try:
        line = _line(socket.create_connection((invitation.host, invitation.port), _JOIN_SECONDS), _JOIN_SECONDS)
        answer_challenge(line, invitation.secret)
        deliver_challenge(line, invitation.secret)
        line.send(rank)
    except (OSError, EOFError, AuthenticationError) as error:
        raise RankLost(f"Rank {rank} cannot reach rank 0, at port {invitation.port} of {invitation.host}.") from error
    _set_deadline(line, invitation.deadline_seconds)
    return Peers(rank, invitation.size, host, [line])


def listen(host: str) -> socket.socket:
    """On a free port of this address alone."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _line(connected: socket.socket, seconds: float) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line = Connection(connected.detach())
    _set_deadline(line, seconds)
    return line


def _set_deadline(line: Connection, seconds: float) -> None:
    """A read or a write that stalls for so long raises BlockingIOError."""
    borrowed = socket.socket(fileno=line.fileno())
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        borrowed.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))
    borrowed.detach()
