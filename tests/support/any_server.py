"""A server that is no engine: it tells what it was sent and how it was started, and has pages and a WebSocket.

any_server.py PORT [LABEL]
"""

import asyncio
import json
import os
import sys

from aiohttp import web

LABEL = sys.argv[2] if len(sys.argv) > 2 else "any"


async def echo(request):
    text = await request.text()
    if request.content_type == "application/json" and (asked := json.loads(text)).get("stream"):
        return await stream(request, asked.get("user", ""))
    own = {"label": LABEL, "pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}
    response = web.json_response(own | {"path": request.raw_path, "headers": dict(request.headers), "body": text})
    response.set_cookie("session", "1")
    return response


async def stream(request, wish):
    """`wish` is "LABEL fails", "LABEL dies" or "endless"."""
    told = request.headers.get("Connection", "")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Told-Connection": told})
    await response.prepare(request)
    await response.write(f": {LABEL} is loading\n\n".encode())
    await asyncio.sleep(0.05)
    if wish == f"{LABEL} fails":
        await response.write(b'event: error\ndata: {"error": {"message": "no"}}\n\n')
        return response
    for _ in range(10**6 if wish == "endless" else 1):
        await response.write(f'data: {{"label": "{LABEL}"}}\n\n'.encode())
        await asyncio.sleep(0.05)
    if wish == f"{LABEL} dies":
        request.transport.abort()
    else:
        await response.write(b"data: [DONE]\n\n")
    return response


async def talk(request):
    socket = web.WebSocketResponse(protocols=["chat"])
    await socket.prepare(request)
    async for message in socket:
        if message.data == "bye":
            await socket.close(code=4001)
        else:
            await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data * 2)
    return socket


async def list_models(_):
    return web.json_response({"data": [{"id": "one", "max_model_len": 4096}, {"id": "org/two"}]})


app = web.Application()
app.add_routes([web.get("/ws", talk), web.get("/v1/models", list_models), web.route("*", "/{path:.*}", echo)])
web.run_app(app, host=os.environ.get("ANY_HOST", "127.0.0.1"), port=int(sys.argv[1]), shutdown_timeout=0.1)
