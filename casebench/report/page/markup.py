"""HTML fragments for a self-contained page. Every value that is not `Markup` is escaped."""

import base64
import io
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from markupsafe import Markup

from casebench.datasets.images import encode_jpeg

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THUMBNAIL_QUALITY = 75


def render_template(template_name: str, /, **context: Any) -> Markup:
    """Render the file `template_name` of templates/ with the variables `context`."""
    return Markup(_get_environment().get_template(template_name).render(context))


def inline_figure(figure: Figure, alt_text: str, rasterize: bool = False) -> Markup:
    """Return an <img> of `figure` as SVG or, with `rasterize`, as PNG, which is smaller for many points."""
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "casebench"}):  # a fixed salt and no date make the output reproducible
        figure.savefig(buffer, format="png" if rasterize else "svg", metadata={"Date": None})
    return _build_img_tag("figure", "png" if rasterize else "svg+xml", buffer.getvalue(), alt_text)


def inline_thumbnail(pixels: np.ndarray, alt_text: str = "") -> Markup:
    """Return an <img> of `pixels`."""
    return _build_img_tag("thumbnail", "jpeg", encode_jpeg(pixels, THUMBNAIL_QUALITY), alt_text)


def _build_img_tag(css_class: str, mime_subtype: str, content: bytes, alt_text: str) -> Markup:
    template = Markup('<img class="{}" alt="{}" src="data:image/{};base64,{}">')
    return template.format(css_class, alt_text, mime_subtype, base64.b64encode(content).decode())


@cache
def _get_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("casebench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
