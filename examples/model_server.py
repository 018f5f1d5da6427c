"""A digit classifier on loopback, which batches the requests that come close together.

Send it lines of 64 comma-separated pixels from 0 to 16. It answers each with a line.
"""

import asyncio
import contextlib

import numpy as np
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import pytbbobs as tbb

model = SVC().fit(*load_digits(return_X_y=True))


def parse(line: bytes) -> np.ndarray:
    """Checked here, so that a bad request fails alone, and not with its whole batch."""
    pixels = np.array([float(text) for text in line.split(b",")])
    if len(pixels) != 64 or not np.isfinite(pixels).all():
        raise ValueError("expected 64 finite numbers")
    return pixels


async def main() -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            async for line in reader:
                try:
                    reply = await service.submit_async(line)
                except ValueError as error:
                    reply = f"error: {error}"
                writer.write(f"{reply}\n".encode())
                await writer.drain()

    pipeline = tbb.Pipeline().map(parse).map_batches(model.predict, 32, timeout=0.005)
    async with pipeline.serve() as service:
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        print("listening on port", server.sockets[0].getsockname()[1], flush=True)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            print(service.stats())


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main())
