"""A relay on loopback that adds delay and limits bandwidth, as a user's network would."""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

_READ_BYTES = 1 << 18
_QUEUED_READS = 256


@contextlib.contextmanager
def relayed(address: str, delay: float, bandwidth: float) -> Iterator[str]:
    """The address to dial. The relay has its own process, so its CPU time is not the client's."""
    if not (delay or bandwidth):
        yield address
        return
    command = [sys.executable, "-P", __file__, address, str(delay), str(bandwidth)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        yield f"127.0.0.1:{int(relay.stdout.readline() if relay.stdout else 0)}"


async def _carry(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float, bandwidth: float
) -> None:
    in_transit: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_QUEUED_READS)

    async def take_in() -> None:
        link_free = 0.0
        while data := await reader.read(_READ_BYTES):
            link_free = max(link_free, time.monotonic()) + (bandwidth and 8 * len(data) / bandwidth)
            await in_transit.put((link_free + delay, data))
        await in_transit.put((0.0, b""))

    async def hand_on() -> None:
        while (item := await in_transit.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
            await writer.drain()

    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        await asyncio.gather(take_in(), hand_on())


async def _serve(target: str, delay: float, bandwidth: float) -> None:
    host, port = target.rsplit(":", 1)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far = await asyncio.open_connection(host.strip("[]"), port, limit=_READ_BYTES)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(
                _carry(reader, far[1], delay / 2, bandwidth),
                _carry(far[0], writer, delay / 2, bandwidth),
            )

    server = await asyncio.start_server(join, "127.0.0.1", 0, limit=_READ_BYTES)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], float(sys.argv[2]), float(sys.argv[3])))
