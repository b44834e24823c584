"""Renders self-contained HTML pages. Jinja escapes every value, so users' text stays text."""

import base64
import io
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

THUMBNAIL_SIZE = 480


def create_thumbnail(array: np.ndarray) -> np.ndarray:
    """Subsample an image or a mask. Arrays of equal size stay aligned."""
    stride = -(-max(array.shape[:2]) // THUMBNAIL_SIZE)
    return array[::stride, ::stride].copy()


def encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_template(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("deeplab"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["data_url"] = encode_data_url
    environment.filters["percent"] = lambda value: "-" if value is None else f"{100 * value:.1f}"
    return environment.get_template(name).render(values)
