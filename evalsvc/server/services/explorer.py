"""Builds the data of the case gallery and the image page."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from evalsvc.analysis.cases.description import describe_cases
from evalsvc.analysis.cases.overlays import (
    MAX_OVERLAYS,
    Canvas,
    Crop,
    OutlineBuilder,
    Overlay,
    build_crop,
    build_overlays,
    get_overlay_key,
    make_canvas,
)
from evalsvc.analysis.cases.selection import find_image_index, get_area_range_names
from evalsvc.analysis.cases.table import ThresholdedRun
from evalsvc.analysis.scoring import ScoredClass
from evalsvc.analysis.slices import list_slices
from evalsvc.schemas.cases import Case, CaseQuery, Cases, wrap_in_list
from evalsvc.schemas.runs import RunInfo
from evalsvc.server.services import image_files, runs
from evalsvc.server.services.cases import CaseList, load_case_list
from evalsvc.server.services.store import Store


class ImageView(CaseQuery):
    """The image page's query: an image, and the gallery filters or image ids to navigate in."""

    image: str
    case: int | None = Field(default=None, ge=0, le=2**31)  # its index in the gallery
    among: Annotated[list[str], Field(max_length=100), BeforeValidator(wrap_in_list)] | None = None


class ImageCanvas(NamedTuple):
    """The image that overlays are drawn on."""

    title: str
    canvas: Canvas
    has_image_file: bool


class GalleryTile(NamedTuple):
    """One case in the gallery, with the crop of its image."""

    case: Case
    image_canvas: ImageCanvas
    crop: Crop


class GalleryPage(NamedTuple):
    """The template variables of the gallery."""

    run: RunInfo
    cases: Cases
    tiles: list[GalleryTile]
    classes: list[ScoredClass]
    area_ranges: list[str]
    slices: list[tuple[str, str | None]]


class NavigationLink(NamedTuple):
    """The image id, and the gallery index if any, of a previous or next link."""

    image: int | str
    case: int | None = None


class ListPosition(NamedTuple):
    """The position of an image in the list that is being navigated."""

    position: int
    total: int
    previous: NavigationLink | None
    next: NavigationLink | None


class RunOverlays(NamedTuple):
    """One run's overlays on an image."""

    run: RunInfo
    overlays: list[Overlay]
    selected_key: str | None  # the key of the selected overlay


class ImagePage(NamedTuple):
    """The template variables of the image page."""

    cases: Cases  # has no items; holds the IoU and score thresholds
    image_canvas: ImageCanvas
    run_overlays: list[RunOverlays]  # the baseline's, if there is one, then the run's
    list_position: ListPosition
    score_range: tuple[float, float]
    max_overlays: int | None  # None unless the image exceeds the limit


def build_gallery_page(store: Store, run_id: str, query: CaseQuery) -> GalleryPage:
    """Load the page of cases that `query` selects, with an image crop for each."""
    run = runs.describe_run(store, run_id)
    filtered_cases = load_case_list(store, run_id, query)
    table = filtered_cases.classified.table
    cases = filtered_cases.get_page(query.offset, query.limit)
    images = table.image[filtered_cases.row_indices[query.offset :][: query.limit]].tolist()
    image_canvases = _load_image_canvases(store, run.dataset, table.current, images)
    tiles = []
    for case, image, image_canvas in zip(cases.items, images, image_canvases, strict=True):
        renderer = OutlineBuilder(table.current, image, image_canvas.canvas)
        tiles.append(
            GalleryTile(
                case,
                image_canvas,
                build_crop(
                    renderer, case, table.baseline, has_image_file=image_canvas.has_image_file
                ),
            )
        )
    scored = table.current.run
    return GalleryPage(
        run=run,
        cases=cases,
        tiles=tiles,
        classes=scored.classes,
        area_ranges=get_area_range_names(scored),
        slices=list_slices(scored.ground_truth, None),
    )


def build_image_page(store: Store, run_id: str, view: ImageView) -> ImagePage:
    """Load the overlays on `view.image` for a run, and for its baseline if `view` has one."""
    run = runs.describe_run(store, run_id)
    filtered_cases = load_case_list(store, run_id, view)
    table = filtered_cases.classified.table
    image = find_image_index(table.current.run.ground_truth.images, view.image)
    [image_canvas] = _load_image_canvases(store, run.dataset, table.current, [image])
    case = _find_selected_case(filtered_cases, view, image)

    def make_run_overlays(
        info: RunInfo, kept: ThresholdedRun, selected_key: str | None
    ) -> RunOverlays:
        return RunOverlays(
            info, build_overlays(OutlineBuilder(kept, image, image_canvas.canvas)), selected_key
        )

    run_overlays = [make_run_overlays(run, table.current, get_overlay_key(case) if case else None)]
    if table.baseline and filtered_cases.baseline:
        same_object = get_overlay_key(case, use_annotation=True) if case else None
        run_overlays.insert(
            0,
            make_run_overlays(
                runs.describe_run(store, filtered_cases.baseline), table.baseline, same_object
            ),
        )
    scores = [
        mark.score for each in run_overlays for mark in each.overlays if mark.score is not None
    ]
    outcomes = table.current.outcomes
    counts = [(each.image == image).sum() for each in (outcomes.annotations, outcomes.predictions)]
    return ImagePage(
        cases=filtered_cases.get_page(0, 0),
        image_canvas=image_canvas,
        run_overlays=run_overlays,
        list_position=_find_list_position(
            filtered_cases, view.case if case else None, view.among, image
        ),
        score_range=(min([0, *scores]), max([1, *scores])),
        max_overlays=MAX_OVERLAYS if max(counts) > MAX_OVERLAYS else None,
    )


def _load_image_canvases(
    store: Store, dataset: str, kept: ThresholdedRun, images: Sequence[int]
) -> list[ImageCanvas]:
    table = kept.run.ground_truth.images
    titles = [table.get_display_name(image) for image in images]
    stored = {row["title"]: row for row in store.catalog.list_image_files(dataset, titles)}
    image_canvases = []
    for image, title in zip(images, titles, strict=True):
        image_row = stored.get(title)
        file_size = None
        if image_row and not table.sizes[image].all():
            file_size = image_files.read_image_size(store, image_row)
        image_canvases.append(
            ImageCanvas(title, make_canvas(kept, image, file_size), image_row is not None)
        )
    return image_canvases


def _find_selected_case(filtered_cases: CaseList, view: ImageView, image: int) -> Case | None:
    """Return the case at index `view.case`, or None if there is none on `image`.

    The list can change after a link is created, for example when a branch gets a new baseline.
    """
    if view.case is None or view.case >= len(filtered_cases.row_indices):
        return None
    table = filtered_cases.classified.table
    row = filtered_cases.row_indices[[view.case]]
    return describe_cases(table, row)[0] if table.image[row] == image else None


def _find_list_position(
    filtered_cases: CaseList, case: int | None, among: list[str] | None, image: int
) -> ListPosition:
    """Locate `image` in the gallery's cases, else in the ids of `among`, else in all images."""
    table = filtered_cases.classified.table
    images = table.current.run.ground_truth.images
    image_indices = [find_image_index(images, each) for each in among or []]
    if case is not None:
        order = table.image[filtered_cases.row_indices]
        index = case
    elif image in image_indices:
        order = np.array(image_indices, np.int32)
        index = image_indices.index(image)
    else:
        order = np.arange(len(images), dtype=np.int32)
        index = image

    def make_link(target_index: int) -> NavigationLink | None:
        if not 0 <= target_index < len(order):
            return None
        return NavigationLink(
            images.ids[order[target_index]], None if case is None else target_index
        )

    return ListPosition(index, len(order), previous=make_link(index - 1), next=make_link(index + 1))
