"""Writes COCO data in the formats of other tools."""

import csv
import io
import json
import zipfile
from itertools import chain
from xml.sax.saxutils import escape, quoteattr

import polars as pl

_OCTAGON = [(-1, -2), (1, -2), (2, -1), (2, 1), (1, 2), (-1, 2), (-2, 1), (-2, -1)]


def zip_files(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def to_xyxy(record):
    x, y, w, h = record["bbox"]
    return [x, y, x + w, y + h]


def to_normalized_cxcywh(record, image):
    x, y, w, h = record["bbox"]
    width, height = image["width"], image["height"]
    return [(x + w / 2) / width, (y + h / 2) / height, w / width, h / height]


class FormatWriter:
    """Writes `records`, the annotations or predictions of the COCO document `ground_truth`."""

    def __init__(self, ground_truth, records):
        self.ground_truth, self.records = ground_truth, records
        self.images = {image["id"]: image for image in ground_truth["images"]}
        self.names = {each["id"]: each["name"] for each in ground_truth["categories"]}
        self.index = {label: index for index, label in enumerate(sorted(self.names))}
        self.by_image = {image: [] for image in self.images}
        for record in records:
            self.by_image[record["image_id"]].append(record)

    def iterate_images(self):
        for key, image in self.images.items():
            yield image, image["file_name"].rpartition(".")[0], self.by_image[key]

    def to_text_files(self, make_row, separator=" "):
        return {
            f"labels/{stem}.txt": "".join(
                separator.join(map(str, make_row(r, image))) + "\n" for r in records
            )
            for image, stem, records in self.iterate_images()
        }

    def to_yolo(self):
        return self.to_text_files(
            lambda r, image: [
                self.index[r["category_id"]],
                *to_normalized_cxcywh(r, image),
                *_get_score_cells(r),
            ]
        )

    def to_text(self, separator=" "):
        return self.to_text_files(
            lambda r, _: [self.names[r["category_id"]], *_get_score_cells(r), *to_xyxy(r)],
            separator,
        )

    def to_yolo_polygons(self):
        """Write each box as an octagon that touches its four sides."""

        def make_row(r, image):
            x, y, w, h = to_normalized_cxcywh(r, image)
            points = [(x + dx * w / 4, y + dy * h / 4) for dx, dy in _OCTAGON]
            return [self.index[r["category_id"]], *chain(*points), *_get_score_cells(r)]

        return self.to_text_files(make_row)

    def to_kitti(self):
        def make_row(r, _):
            name = self.names[r["category_id"]]
            return [
                name,
                0,
                0,
                -10,
                *to_xyxy(r),
                -1,
                -1,
                -1,
                -1000,
                -1000,
                -1000,
                -10,
                *_get_score_cells(r),
            ]

        return self.to_text_files(make_row)

    def to_visdrone(self):
        files = self.to_text_files(
            lambda r, _: [*r["bbox"], r.get("score", 1), r["category_id"], 0, 0]
        )
        return {name: text.replace(" ", ",") for name, text in files.items()}

    def to_mot(self):
        """Write one sequence whose frame numbers are the image ids."""
        rows = (
            [r["image_id"], -1, *r["bbox"], r.get("score", 1), r["category_id"], 1]
            for r in self.records
        )
        return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()

    def to_voc_results(self):
        lines = {name: [] for name in self.names.values()}
        for _, stem, records in self.iterate_images():
            for r in records:
                cells = [stem, r["score"], *to_xyxy(r)]
                lines[self.names[r["category_id"]]].append(" ".join(map(str, cells)) + "\n")
        return {f"comp4_det_test_{name}.txt": "".join(rows) for name, rows in lines.items()}

    def list_class_names(self):
        return [self.names[label] for label in sorted(self.names)]

    def to_image_sizes_csv(self):
        rows = (f"{i['file_name']},{i['width']},{i['height']}\n" for i in self.images.values())
        return "file_name,width,height\n" + "".join(rows)

    def to_voc(self):
        def format_object(record):
            sides = zip(("xmin", "ymin", "xmax", "ymax"), to_xyxy(record), strict=True)
            return (
                f"<object><name>{escape(self.names[record['category_id']])}</name>"
                f"<difficult>{record.get('ignore', 0)}</difficult>"
                f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in sides)}</bndbox>"
                "</object>\n"
            )

        return {
            f"Annotations/{stem}.xml": f"<annotation><filename>{image['file_name']}</filename>"
            f"<size><width>{image['width']}</width><height>{image['height']}</height></size>\n"
            f"{''.join(map(format_object, records))}</annotation>"
            for image, stem, records in self.iterate_images()
        }

    def to_cvat(self):
        lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>"]
        for image, _, records in self.iterate_images():
            lines.append(
                '<image name="{file_name}" width="{width}" height="{height}">'.format(**image)
            )
            box = '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
            lines += [
                box.format(quoteattr(self.names[r["category_id"]]), *to_xyxy(r)) for r in records
            ]
            lines.append("</image>")
        return "\n".join([*lines, "</annotations>"]).encode()

    def to_csv(self):
        header = ["filename", "class", "xmin", "ymin", "xmax", "ymax"]
        rows = [header + ["score"] * len(_get_score_cells(self.records[0]))]
        for r in self.records:
            cells = [self.images[r["image_id"]]["file_name"], self.names[r["category_id"]]]
            rows.append(cells + to_xyxy(r) + _get_score_cells(r))
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue()

    def to_open_images(self):
        lines = ["ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf"]
        for image, stem, records in self.iterate_images():
            for r in records:
                x1, y1, x2, y2 = to_xyxy(r)
                sides = [
                    x1 / image["width"],
                    x2 / image["width"],
                    y1 / image["height"],
                    y2 / image["height"],
                ]
                cells = [
                    stem,
                    "x",
                    self.names[r["category_id"]],
                    r.get("score", 1),
                    *sides,
                    r.get("iscrowd", 0),
                ]
                lines.append(",".join(map(str, cells)))
        return "\n".join(lines).encode()

    def to_coco_document(self):
        """Write a COCO document with the ground truth's ids, assigned in reverse order."""
        image_id = dict(zip(self.images, reversed(self.images), strict=True))
        class_id = dict(zip(self.names, reversed(self.names), strict=True))
        return {
            "images": [image | {"id": image_id[key]} for key, image in self.images.items()],
            "categories": [{"id": class_id[key], "name": name} for key, name in self.names.items()],
            "annotations": [
                r | {"image_id": image_id[r["image_id"]], "category_id": class_id[r["category_id"]]}
                for r in self.records
            ],
        }

    def to_ultralytics(self):
        return [
            {"image_id": stem, "file_name": image["file_name"]}
            | {key: r[key] for key in ("category_id", "bbox", "score")}
            for image, stem, records in self.iterate_images()
            for r in records
        ]

    def to_darknet(self):
        def make_detection(r, image):
            box = zip(
                ("center_x", "center_y", "width", "height"),
                to_normalized_cxcywh(r, image),
                strict=True,
            )
            label = {"class_id": self.index[r["category_id"]], "name": self.names[r["category_id"]]}
            return label | {"relative_coordinates": dict(box), "confidence": r["score"]}

        return [
            {
                "filename": f"/data/{image['file_name']}",
                "objects": [make_detection(r, image) for r in records],
            }
            for image, _, records in self.iterate_images()
        ]

    def to_per_image_records(self):
        return [
            {
                "image_id": image["id"],
                "boxes": [to_xyxy(r) for r in records],
                "labels": [r["category_id"] for r in records],
                "scores": [r["score"] for r in records],
            }
            for image, _, records in self.iterate_images()
        ]

    def to_odgt(self):
        def make_detection(r):
            return {"box": r["bbox"], "score": r["score"], "tag": r["category_id"]}

        lines = (
            json.dumps({"ID": stem, "dtboxes": list(map(make_detection, records))})
            for _, stem, records in self.iterate_images()
        )
        return "\n".join(lines).encode()

    def to_json_table(self):
        return [
            dict(zip(("x_min", "y_min", "x_max", "y_max"), to_xyxy(r), strict=True))
            | {"class_id": self.index[r["category_id"]], "confidence": r["score"], "tracker_id": ""}
            | {"class_name": self.names[r["category_id"]], "file_name": image["file_name"]}
            for image, _, records in self.iterate_images()
            for r in records
        ]

    def to_json_lines(self):
        return "".join(json.dumps(record) + "\n" for record in self.records).encode()

    def to_parquet(self):
        buffer = io.BytesIO()
        pl.DataFrame(self.records).write_parquet(buffer)
        return buffer.getvalue()


def _get_score_cells(record):
    return [record["score"]] if "score" in record else []
