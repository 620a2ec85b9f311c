"""Converts predictions to the coordinate frame of a network's input."""


def transform_to_frame(frame, ground_truth, predictions):
    kind, _, size = frame.partition(":")
    input_size = [int(side) for side in size.split("x")] if size else None
    sizes = {image["id"]: (image["width"], image["height"]) for image in ground_truth["images"]}

    def compute_gain_and_padding(image_size, axis):
        side, shorter, longer = image_size[axis], min(image_size), max(image_size)
        match kind:
            case "resize":
                return input_size[axis] / side, 0
            case "shorter_side":
                gain = input_size[0] / shorter
                return (input_size[1] / longer if gain * longer > input_size[1] else gain), 0
            case "square":
                return 1, (longer - side) // 2
            case "square_stretched":
                return side / longer, (longer - side) / 2 * side / longer
            case "square_topleft_stretched":
                return side / longer, 0
        gain = min(new / old for new, old in zip(input_size, image_size, strict=True))
        total_padding = input_size[axis] - round(side * gain)
        padding = {"letterbox": total_padding, "letterbox_rect": total_padding % 32}.get(kind, 0)
        return gain, round(padding / 2 - 0.1)

    def transform_record(record):
        box = list(record["bbox"])
        for axis in range(2):
            gain, padding = compute_gain_and_padding(sizes[record["image_id"]], axis)
            box[axis] = box[axis] * gain + padding
            box[axis + 2] *= gain
        return record | {"bbox": box}

    return list(map(transform_record, predictions))


def clip_to_images(ground_truth, predictions):
    images = {image["id"]: image for image in ground_truth["images"]}

    def clip_record(record):
        image = images[record["image_id"]]
        if not image["width"]:
            return record
        x, y, w, h = record["bbox"]
        left, right = (min(max(edge, 0), image["width"]) for edge in (x, x + w))
        top, bottom = (min(max(edge, 0), image["height"]) for edge in (y, y + h))
        return record | {"bbox": [left, top, right - left, bottom - top]}

    return list(map(clip_record, predictions))
