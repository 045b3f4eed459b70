"""ASGI apps that are not FastAPI's."""

import asyncio


async def fetch():
    await asyncio.sleep(0.03)


async def bare(scope, receive, send):
    if scope["type"] == "http":
        await fetch()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})


def starlette():
    from starlette import applications, responses, routing

    async def look_up(request):
        await fetch()
        return responses.Response()

    return applications.Starlette(routes=[routing.Route("/{key}", look_up)])
