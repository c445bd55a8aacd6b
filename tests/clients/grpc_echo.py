"""Calls an echo service: once, then in lockstep over a stream, then to get an error."""

import queue

import grpc

with grpc.secure_channel("api.test:443", grpc.ssl_channel_credentials()) as channel:
    print(channel.unary_unary("/echo.Echo/Say")(b"hello", timeout=30).decode())

    outbox = queue.Queue()
    replies = channel.stream_stream("/echo.Echo/Chat")(iter(outbox.get, None), timeout=30)
    for message in (b"one", b"two"):
        outbox.put(message)
        print(next(replies).decode())
    outbox.put(None)
    assert list(replies) == []

    try:
        channel.unary_unary("/echo.Echo/Missing")(b"", timeout=30)
    except grpc.RpcError as error:
        print(error.code().name)
