"""Has mitmproxy pass events on as they come. It would otherwise wait for the end of the stream."""

from typing import Any


def responseheaders(flow: Any) -> None:
    if flow.response.headers.get("content-type") == "text/event-stream":
        flow.response.stream = True
