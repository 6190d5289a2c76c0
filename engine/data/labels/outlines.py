"""Regions that were drawn on a slide, in QuPath's GeoJSON or ASAP's XML, and the tiles in them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely.geometry import shape

from engine.data import files
from engine.data.labels import names
from engine.errors import UserError

NAMES = r"\.(geojson|json|xml)$"
REST = ""  # the class of tissue outside every region, and of what is cut out of one
BORDER = "|"  # of a tile that is partly in a region
_UNNAMED = "annotated"
_ASAP_GROUPS = {"_0": "tumour", "_1": "tumour", "_2": REST, "none": _UNNAMED, "exclusion": REST}


class Region(NamedTuple):
    name: str
    area: Any  # a valid shapely geometry, in pixels of level 0


def read(location: files.Location, origin: tuple[int, int]) -> list[Region]:
    """A smaller region is cut out of any larger one of another class that it overlaps."""
    content = files.read_bytes(location)
    try:
        is_xml = location.id.lower().endswith(".xml")
        drawn = list(_from_asap(content) if is_xml else _from_qupath(content, origin))
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        raise UserError(f"{location.id} is not QuPath's GeoJSON or ASAP's XML: {error}.") from None
    # Hand-drawn outlines often cross themselves.
    drawn = [Region(n, shapely.make_valid(a, method="structure")) for n, a in drawn]
    drawn = sorted((own for own in drawn if own.area.area), key=lambda own: own.area.area)
    tree, regions = shapely.STRtree([area for _, area in drawn]), []
    for place, (name, area) in enumerate(drawn):
        others = [n for n in tree.query(area, "intersects").tolist() if drawn[n].name != name]
        if names.folded(name) == "normal" and any(n > place for n in others):
            name = REST  # Camelyon17 cuts holes so
        smaller = shapely.union_all([drawn[n].area for n in others if n < place])
        regions.append(Region(name, area.difference(smaller)))
    return [region for region in regions if region.name != REST]


def _from_qupath(content: bytes, origin: tuple[int, int]) -> Iterator[Region]:
    whole = json.loads(content)
    for feature in whole if isinstance(whole, list) else whole.get("features", [whole]):
        properties = feature.get("properties") or {}
        kind = properties.get("objectType", properties.get("object_type", "annotation"))
        if kind == "annotation":
            named = properties.get("classification") or {}
            name = named if isinstance(named, str) else named.get("name") or named.get("names")
            name = ": ".join(name) if isinstance(name, list) else name
            area = shapely.transform(shape(feature["geometry"]), lambda xy: xy + origin)
            yield Region(name or _UNNAMED, area)


def _from_asap(content: bytes) -> Iterator[Region]:
    root = ElementTree.fromstring(content)
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it begins with {root.tag}")
    for drawn in root.iter("Annotation"):
        points = sorted(drawn.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
        corners = [[float(p.attrib[axis].replace(",", ".")) for axis in "XY"] for p in points]
        if len(corners) > 2 and drawn.get("Type") != "PointSet":
            group = drawn.get("PartOfGroup", "None")
            yield Region(_ASAP_GROUPS.get(group.lower(), group), shapely.Polygon(corners))


def classes_at(boxes: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
    """For boxes [N, 4]: the class that covers half or more, REST if none touches, else BORDER."""
    found, tiles = np.full(len(boxes), REST, object), shapely.box(*boxes.T)
    most = np.zeros(len(boxes))
    for name in dict.fromkeys(region.name for region in regions):
        area = shapely.union_all([region.area for region in regions if region.name == name])
        shapely.prepare(area)
        share = shapely.contains(area, tiles).astype(float)
        edge = shapely.intersects(area, tiles) & (share == 0)
        cut = [shapely.clip_by_rect(area, *box).area for box in boxes[edge].tolist()]
        share[edge] = cut / shapely.area(tiles[edge])
        found[share > most] = np.where(share[share > most] >= 0.5, name, BORDER)
        most = np.maximum(most, share)
    return found
