"""Makes pictures and clips for tests, and serves them on loopback."""

import base64
import io
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import numpy as np
from PIL import Image, ImageDraw

LOOPBACK = (ip_network("127.0.0.1/32"),)  # the `allowed_networks` that reach `serving`
CODECS = {"mp4": "libx264", "mov": "libx264", "matroska": "libx264", "webm": "libvpx"}


def picture(width, height, seed=0):
    """Returns an image of shapes on a gradient, with no symmetry."""
    random = np.random.default_rng(seed)
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    ramps = np.stack([x, y, (1 - x) * (1 - y / 2)], axis=-1)[..., random.permutation(3)]
    image = Image.fromarray((ramps * random.integers(120, 200, 3) + random.integers(0, 56, 3)).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse) * 3:
        left, top = random.uniform(0, 0.8, 2)
        right, bottom = random.uniform(0.1, 0.35, 2) + np.array([left, top])
        colour = tuple(random.integers(0, 256, 3).tolist())
        shape((left * width, top * height, right * width, bottom * height), fill=colour)
    return image


def encoded(image, format="PNG", **options):
    """Returns an image as a file's bytes."""
    file = io.BytesIO()
    if format in ("HEIC", "HEIF"):
        import pillow_heif

        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format, **options)
    return file.getvalue()


def clip(frames, size=(64, 48), fps=10, format="mp4", seed=0, **options):
    """Returns a video file whose frame `i` shows `picture(*size, seed + i)`."""
    return filmed([picture(*size, seed + index) for index in range(frames)], fps, format, **options)


def filmed(images, fps=10, format="mp4", *, codec=None, ticks=None, prepare=None, muxer=None, **encoder):
    """Returns a video file of these images.

    `ticks` are the frames' times in units of 1 / fps. `prepare` is called with the stream before it is written.
    """
    import av

    file, rate = io.BytesIO(), Fraction(fps).limit_denominator(1001)
    with av.open(file, "w", format=format, options=muxer or {}) as container:
        stream = container.add_stream(codec or CODECS[format], rate, {key: str(encoder[key]) for key in encoder})
        stream.width, stream.height = images[0].size
        stream.pix_fmt = "yuv444p" if stream.name == "libx264" and (stream.width | stream.height) % 2 else "yuv420p"
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = tick, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(content, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(content).decode()}"


@dataclass(frozen=True)
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)  # None leaves a header out
    body_pause: float = 0  # seconds before each byte
    head_pause: float = 0


def redirect(location, status=302):
    return Reply(status=status, headers={"Location": location})


@dataclass
class Site:
    routes: dict  # by path, bytes or a Reply; may be changed while serving
    origin: str = ""
    hits: Counter = field(default_factory=Counter)  # by path
    headers: list = field(default_factory=list)  # of each request

    def url(self, path):
        return self.origin + path


@contextmanager
def serving(routes, tls=None):
    """Yields a `Site` on loopback. `tls` is a server's SSL context."""
    site, stopped = Site(routes), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.hits[self.path] += 1
            site.headers.append(dict(self.headers))
            reply = site.routes.get(self.path, Reply(status=404))
            reply = Reply(reply) if isinstance(reply, bytes) else reply
            headers = {"Content-Length": len(reply.body), "Connection": "close"} | reply.headers
            lines = [f"{name}: {value}\r\n" for name, value in headers.items() if value is not None]
            with suppress(OSError):
                self.send(f"HTTP/1.1 {reply.status} Reason\r\n{''.join(lines)}\r\n".encode(), reply.head_pause)
                self.send(reply.body, reply.body_pause)

        def send(self, content, pause):
            for piece in [bytes([byte]) for byte in content] if pause else [content]:
                if not stopped.wait(pause):
                    self.wfile.write(piece)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        site.origin = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield site
        finally:
            stopped.set()
            server.shutdown()
            thread.join()
