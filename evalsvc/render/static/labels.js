// Overlay labels. Their size is independent of the zoom, and one with no free position is omitted.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const FONT_PIXELS = 12;
const HEIGHT_PIXELS = 16;
const PADDING_PIXELS = 3;
const MAX_COVERED_FRACTION = 0.1; // of the viewport area, so that labels do not obscure the image

const measureContext = document.createElement("canvas").getContext("2d");
measureContext.font = `600 ${FONT_PIXELS}px system-ui, sans-serif`;

const isOverlapping = (a, b) =>
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

function createSvgElement(name, attributes) {
  const element = document.createElementNS(SVG_NAMESPACE, name);
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
  return element;
}

/** Return the rectangles above, at the top of and below `box` that are within `viewport`. */
function getCandidateRects(box, width, height, viewport) {
  const x = Math.max(viewport.x, Math.min(box.x, viewport.x + viewport.width - width));
  const tops = [box.y - height, Math.max(box.y, viewport.y), box.y + box.height];
  const visible = tops.filter((y) => y >= viewport.y && y + height <= viewport.y + viewport.height);
  return visible.map((y) => ({ x, y, width, height }));
}

function createLabel({ text, type }, rect, unitsPerPixel) {
  const group = createSvgElement("g", { class: `overlay-${type}`, transform: `translate(${rect.x} ${rect.y}) scale(${unitsPerPixel})` });
  const textElement = createSvgElement("text", { x: PADDING_PIXELS, y: FONT_PIXELS, "font-size": FONT_PIXELS });
  textElement.textContent = text;
  group.append(createSvgElement("rect", { width: rect.width / unitsPerPixel, height: HEIGHT_PIXELS, rx: 2 }), textElement);
  return group;
}

/** Draw `items`, each `{ text, type, box }`, in `viewer`. Earlier items have priority. */
export function drawLabels(viewer, items) {
  const viewport = viewer.viewBox.baseVal;
  const unitsPerPixel = 1 / viewer.getScreenCTM().a;
  const occupiedRects = [];
  const labels = [];
  let remainingArea = MAX_COVERED_FRACTION * viewport.width * viewport.height;
  for (const item of items.filter(({ box }) => isOverlapping(box, viewport))) {
    if (remainingArea <= 0) break;
    const width = (measureContext.measureText(item.text).width + 2 * PADDING_PIXELS) * unitsPerPixel;
    const candidates = getCandidateRects(item.box, width, HEIGHT_PIXELS * unitsPerPixel, viewport);
    const freeRect = candidates.find((rect) => !occupiedRects.some((other) => isOverlapping(rect, other)));
    if (!freeRect) continue;
    remainingArea -= freeRect.width * freeRect.height;
    occupiedRects.push(freeRect);
    labels.push(createLabel(item, freeRect, unitsPerPixel));
  }
  viewer.querySelector(".labels").replaceChildren(...labels);
}
