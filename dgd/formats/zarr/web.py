"""Files on a web server, which may neither list folders nor serve ranges of bytes."""

from http import HTTPStatus
from typing import Any

from fsspec.implementations.http import HTTPFileSystem


class WebFiles(HTTPFileSystem):
    """fsspec's HTTP, made safe for chunks: only "not found" means that one is absent."""

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        if start is None and end is None:
            return await super()._cat_file(url)
        if start == end:
            return b""
        options, wanted = dict(self.kwargs), await self._process_limits(url, start, end)
        options["headers"] = {**options.get("headers", {}), "Range": wanted}
        session = await self.set_session()
        async with session.get(self.encode_url(url), **options) as response:
            self._raise_not_found_for_status(response, url)
            content = await response.read()
        return content if response.status == HTTPStatus.PARTIAL_CONTENT else content[start:end]

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        try:
            info = await super()._info(url, **options)
        except FileNotFoundError as error:  # which fsspec raises for any failure
            cause = error.__cause__
            if cause is None or getattr(cause, "status", None) == HTTPStatus.NOT_FOUND:
                raise
            raise OSError(f"{url} cannot be read: {cause}") from cause
        return {**info, "mtime": info.get("Last-Modified")}

    async def _find(self, path: str, *_: Any, detail: bool = False, **__: Any) -> Any:
        """Return an array's metadata file, which must stand for its chunks in a digest."""
        urls = [f"{path}/{name}" for name in ("zarr.json", ".zarray")]
        found = {url: await self._info(url) for url in urls if await self._exists(url)}
        return found if detail else list(found)
