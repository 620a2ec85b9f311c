"""Render each image of the example dataset: python examples/draw_photos.py DIRECTORY"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SCALE = 3  # small objects stay sharp when the gallery enlarges them
DARK_GRAY = "#2b313b"
COLORS = ["#5b6f8f", "#8f5b66", "#58796c", "#77679a", "#96795a", "#e9edf2"]


class BoxCanvas:
    """Draws on `image` in coordinates normalized to the xywh box `bbox`."""

    def __init__(self, image, bbox):
        self.draw = ImageDraw.Draw(image)
        self.x, self.y, self.width, self.height = (SCALE * value for value in bbox)

    def to_pixels(self, *points):
        """Convert normalized (x, y) `points` to pixel coordinates."""
        return [(self.x + x * self.width, self.y + y * self.height) for x, y in points]

    def draw_line(self, color, thickness, *points):
        """Draw a polyline through `points`. `thickness` is a fraction of the box height."""
        self.draw.line(
            self.to_pixels(*points), color, round(thickness * self.height), joint="curve"
        )

    def draw_rounded_rectangle(self, color, top_left, bottom_right):
        """Fill a rounded rectangle between two normalized corners."""
        self.draw.rounded_rectangle(self.to_pixels(top_left, bottom_right), self.height / 14, color)

    def fill_ellipse(self, color, top_left, bottom_right):
        """Fill the ellipse between two normalized corners."""
        self.draw.ellipse(self.to_pixels(top_left, bottom_right), color)

    def outline_ellipse(self, color, top_left, bottom_right):
        """Outline the ellipse between two normalized corners."""
        self.draw.ellipse(
            self.to_pixels(top_left, bottom_right), outline=color, width=round(self.height / 22)
        )


def draw_person(canvas, color):
    """Draw a person in `color` that fills `canvas`."""
    canvas.draw_line(DARK_GRAY, 0.09, (0.28, 1), (0.42, 0.52), (0.58, 0.52), (0.72, 1))
    canvas.draw_line(color, 0.06, (0.07, 0.55), (0.25, 0.24), (0.75, 0.24), (0.93, 0.55))
    canvas.draw_rounded_rectangle(color, (0.24, 0.19), (0.76, 0.58))
    canvas.fill_ellipse("#c9a184", (0.29, 0), (0.71, 0.18))


def draw_car(canvas, color):
    """Draw a car in `color` that fills `canvas`."""
    canvas.draw.polygon(canvas.to_pixels((0.12, 0.45), (0.26, 0), (0.68, 0), (0.86, 0.45)), color)
    canvas.draw.polygon(
        canvas.to_pixels((0.21, 0.4), (0.3, 0.08), (0.65, 0.08), (0.77, 0.4)), "#cfe0ea"
    )
    canvas.draw_line(color, 0.05, (0.48, 0.05), (0.48, 0.45))
    canvas.draw_rounded_rectangle(color, (0, 0.4), (1, 0.84))
    for left in (0.12, 0.66):
        canvas.fill_ellipse(DARK_GRAY, (left, 0.65), (left + 0.22, 1))
        canvas.fill_ellipse("#aab2bd", (left + 0.07, 0.76), (left + 0.15, 0.89))


def draw_bicycle(canvas, color):
    """Draw a bicycle in `color` that fills `canvas`."""
    canvas.outline_ellipse(DARK_GRAY, (0, 0.53), (0.43, 1))
    canvas.outline_ellipse(DARK_GRAY, (0.57, 0.53), (1, 1))
    canvas.draw_line(
        color, 0.05, (0.36, 0.36), (0.21, 0.77), (0.48, 0.77), (0.7, 0.36), (0.36, 0.36)
    )
    canvas.draw_line(color, 0.05, (0.48, 0.77), (0.32, 0.18))
    canvas.draw_line(color, 0.05, (0.79, 0.77), (0.65, 0.03))
    canvas.draw_line(DARK_GRAY, 0.06, (0.22, 0.17), (0.41, 0.17))
    canvas.draw_line(DARK_GRAY, 0.06, (0.56, 0.03), (0.74, 0.03))


def draw_street(rng, width, height):
    """Return a background image of `width` by `height`, enlarged by `SCALE`."""
    image = Image.new("RGB", (SCALE * width, SCALE * height), "#a9afb7")
    canvas = BoxCanvas(image, (0, 0, width, height))
    road_top = rng.uniform(0.12, 0.3)
    for top, bottom in ((0, road_top), (road_top + 0.6, 1)):
        canvas.draw.rectangle(canvas.to_pixels((0, top), (1, bottom)), "#cfccc3")
    for dash in range(8):
        canvas.draw_line(
            "#eceef0", 0.012, (dash / 8, road_top + 0.3), (dash / 8 + 0.07, road_top + 0.3)
        )
    return image


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    rng = random.Random(1)
    ground_truth = json.loads(Path(__file__).with_name("gt.json").read_text())
    draw_functions = {1: draw_person, 2: draw_car, 3: draw_bicycle}
    for image_record in ground_truth["images"]:
        image = draw_street(rng, image_record["width"], image_record["height"])
        annotations = [
            annotation
            for annotation in ground_truth["annotations"]
            if annotation["image_id"] == image_record["id"]
        ]
        for annotation in sorted(annotations, key=lambda annotation: -annotation["area"]):
            draw_functions[annotation["category_id"]](
                BoxCanvas(image, annotation["bbox"]), rng.choice(COLORS)
            )
        image.save(output_directory / image_record["file_name"], quality=85)
