"""Registration of the web UI's routes."""

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from evalsvc.render.pages import PLOTLY_SCRIPT_PATH, STATIC_DIRECTORY
from evalsvc.server.web import dataset, home, runs, sign_in
from evalsvc.server.web.responses import render_page_response


def add_pages(app: FastAPI) -> None:
    """Add the pages, static files and Swagger UI to `app`."""

    @app.get("/static/plotly.js", include_in_schema=False)
    async def get_plotly_script() -> FileResponse:
        return FileResponse(str(PLOTLY_SCRIPT_PATH), headers={"Cache-Control": "max-age=86400"})

    @app.get("/docs", include_in_schema=False)
    async def show_swagger_ui() -> Response:
        return render_page_response("swagger.html")

    app.mount("/static", StaticFiles(directory=str(STATIC_DIRECTORY)))
    for module in (home, sign_in, dataset, runs):
        app.include_router(module.router)
