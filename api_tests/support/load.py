"""Small requests that are expensive to evaluate."""

import socket

from api_tests.support.service import to_bytes

BOX = [1, 1, 9, 9]


def begin_request(service, method, path, body=b""):
    """Send a request and return its socket without reading the response."""
    body = to_bytes(body)
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=60)
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def make_perfect_dataset(classes, images):
    """Return one annotation per class and exact predictions. Images have a `group` below 200."""
    objects = [
        {"id": key + 1, "image_id": key % images, "category_id": key, "bbox": BOX}
        for key in range(classes)
    ]
    ground_truth = {
        "images": [{"id": key, "group": key % 200} for key in range(images)],
        "categories": [{"id": key} for key in range(classes)],
        "annotations": objects,
    }
    return ground_truth, [each | {"score": 0.5} for each in objects]
