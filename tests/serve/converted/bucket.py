"""As much of Cloud Storage's JSON API as TensorStore uses, on loopback."""

import itertools

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


def bucket_app(objects, should_refuse=lambda name: False):
    generations = itertools.count(1)

    def described(name):
        content, generation = objects[name]
        return {"name": name, "size": str(len(content)), "generation": str(generation)}

    async def upload(request):
        name = request.query_params["name"]
        if should_refuse(name):
            return JSONResponse({"error": {"message": "not allowed"}}, 403)
        objects[name] = await request.body(), next(generations)
        return JSONResponse(described(name))

    async def listing(request):
        given = request.query_params
        start, end = given.get("startOffset", given.get("prefix", "")), given.get("endOffset", "~")
        return JSONResponse({"items": [described(one) for one in objects if start <= one < end]})

    async def one_object(request):
        if (name := request.path_params["name"]) not in objects:
            return Response(status_code=404)
        if request.method == "DELETE":
            del objects[name]
            return Response(status_code=204)
        if request.query_params.get("alt") != "media":
            return JSONResponse(described(name))
        content, generation = objects[name]
        headers = {"x-goog-generation": str(generation)}
        if not (wanted := request.headers.get("range")):
            return Response(content, headers=headers)
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        headers["content-range"] = f"bytes {first}-{last}/{len(content)}"
        return Response(content[first : last + 1], 206, headers)

    return Starlette(
        routes=[
            Route("/upload/storage/v1/b/models/o", upload, methods=["POST"]),
            Route("/storage/v1/b/models/o", listing),
            Route("/storage/v1/b/models/o/{name:path}", one_object, methods=["GET", "DELETE"]),
        ]
    )
