// The image page: filters overlays by score threshold and class, and tracks the selection.

import { drawLabels } from "./labels.js";
import { isShortcut } from "./navigation.js";
import { Viewport } from "./zoom.js";

const ZOOM_STEP = 1.6;
const CLICK_TOLERANCE_PIXELS = 4; // maximum distance from a box at which a click selects it
const LABELED_TYPES = ["fn", "fp", "tp"];

const form = document.getElementById("controls");
const controls = form.elements;
const thresholdDescription = document.querySelector("[data-threshold-description]");
const initialDescription = thresholdDescription.textContent;

function readOverlay(shape, listItem) {
  const [x, y, width, height] = shape.dataset.box.split(" ").map(Number);
  const score = listItem.querySelector("[data-score]")?.textContent ?? "";
  const text = `${shape.dataset.label} ${score}`.trim();
  return { ...shape.dataset, shape, listItem, text, box: { x, y, width, height }, displayType: null };
}

function readPanel(section) {
  const viewer = section.querySelector(".viewer");
  const listItems = section.querySelectorAll("[data-overlay-key]");
  const overlays = [...viewer.querySelectorAll("[data-key]")].map((shape, index) => readOverlay(shape, listItems[index]));
  return { section, viewer, overlays, selected: overlays.find(({ key }) => key === section.dataset.selectedKey) };
}

const panels = [...document.querySelectorAll(".run-panel")].map(readPanel);

/** Return the type to draw `overlay` as under the current filters, or null if it is hidden. */
function getDisplayType(overlay) {
  if (controls.label.value && overlay.label !== controls.label.value) return null;
  const threshold = controls.threshold.valueAsNumber;
  const isBelowThreshold = Number.isNaN(threshold) ? "belowThreshold" in overlay : Number(overlay.score) < threshold;
  if (!isBelowThreshold) return overlay.type;
  return overlay.type === "gt" ? "fn" : null; // ground truth whose TP is filtered out is an FN
}

function updatePanel(panel) {
  const { overlays, selected } = panel;
  for (const overlay of overlays) {
    overlay.displayType = getDisplayType(overlay);
    const isPaired = overlay.key === selected?.pairedKey;
    const type = overlay.displayType ?? (isPaired && selected.displayType !== null ? "nearest" : "hidden");
    overlay.shape.setAttribute("class", `overlay-${type}`);
    overlay.shape.classList.toggle("selected", overlay === selected || isPaired);
    overlay.listItem.hidden = overlay.displayType === null || (overlay.displayType === "gt" && overlay !== selected);
    overlay.listItem.ariaCurrent = String(overlay === selected);
    overlay.listItem.classList.toggle("below-threshold", overlay.displayType !== overlay.type);
  }
  panel.viewer.classList.toggle("has-selection", Boolean(selected?.displayType));
  const countOverlays = (type) => overlays.filter((overlay) => overlay.displayType === type).length;
  const outcomeCounts = `TP: ${countOverlays("tp")} · FP: ${countOverlays("fp")} · FN: ${countOverlays("fn")}`;
  panel.section.querySelector("[data-outcome-counts]").textContent = outcomeCounts;
  updateLabels(panel);
}

function updateLabels({ viewer, overlays, selected }) {
  const candidates = overlays.filter((overlay) => LABELED_TYPES.includes(overlay.displayType));
  const labeled = selected?.displayType ? [selected] : candidates;
  drawLabels(viewer, labeled.map(({ text, box, displayType }) => ({ text, box, type: displayType })));
}

function selectOverlay(panel, overlay) {
  panel.selected = overlay;
  updatePanel(panel);
  if (!overlay) return;
  const list = overlay.listItem.parentNode;
  list.scrollTop = overlay.listItem.offsetTop - (list.clientHeight - overlay.listItem.offsetHeight) / 2;
}

/** Select the smallest overlay at `point`. Repeated clicks select larger ones, then none. */
function selectAtPoint(viewer, point) {
  const panel = panels.find((each) => each.viewer === viewer);
  const tolerance = CLICK_TOLERANCE_PIXELS / viewer.getScreenCTM().a;
  const isWithin = (value, start, length) => value >= start - tolerance && value <= start + length + tolerance;
  const containsPoint = ({ box }) => isWithin(point.x, box.x, box.width) && isWithin(point.y, box.y, box.height);
  const getArea = ({ box }) => box.width * box.height;
  const overlaysAtPoint = panel.overlays.filter((overlay) => overlay.displayType && containsPoint(overlay)).sort((a, b) => getArea(a) - getArea(b));
  selectOverlay(panel, overlaysAtPoint[overlaysAtPoint.indexOf(panel.selected) + 1]);
}

const viewport = new Viewport(panels.map(({ viewer }) => viewer), { onChange: () => panels.forEach(updateLabels), onClick: selectAtPoint });

function zoomIn() {
  viewport.zoomBy(ZOOM_STEP);
  const { selected } = panels.at(-1);
  if (selected) viewport.centerOn(selected.box);
}
const zoomOut = () => viewport.zoomBy(1 / ZOOM_STEP);
const fitImage = () => viewport.resetZoom();
const clearSelection = () => panels.forEach((panel) => selectOverlay(panel, undefined));

controls.zoomIn.addEventListener("click", zoomIn);
controls.zoomOut.addEventListener("click", zoomOut);
controls.fit.addEventListener("click", fitImage);
const KEY_BINDINGS = { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: fitImage, Escape: clearSelection };
document.addEventListener("keydown", (event) => isShortcut(event) && KEY_BINDINGS[event.key]?.());

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  // The number input holds the effective threshold, so the displayed value matches the overlays.
  if (target === controls.slider) controls.threshold.value = Math.floor(target.valueAsNumber * 1000) / 1000;
  const { value } = controls.threshold;
  if (target === controls.threshold && value) controls.slider.value = value;
  thresholdDescription.textContent = value ? `The score threshold is ${value}.` : initialDescription;
  panels.forEach(updatePanel);
});
addEventListener("resize", () => panels.forEach(updateLabels));

for (const panel of panels) {
  for (const overlay of panel.overlays) {
    overlay.listItem.addEventListener("click", () => {
      panel.selected = panel.selected === overlay ? undefined : overlay;
      updatePanel(panel);
      viewport.centerOn(overlay.box);
    });
  }
  selectOverlay(panel, panel.selected);
}
